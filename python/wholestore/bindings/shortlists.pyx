"""The first pass of a search on the CPU. shortlists.hpp describes it."""

from libc.stdint cimport int32_t, int64_t
from libcpp.memory cimport unique_ptr

from wholestore.bindings.backend cimport address
from wholestore.bindings.core cimport raise_error


cdef extern from "cpu/shortlists.hpp" namespace "wholestore::cpu" nogil:
    cdef enum class Metric(int32_t):
        pass

    cdef struct ShortlistQueries:
        const float* vectors
        int64_t count
        int64_t width
        Metric metric
        float smallest_norm
        int64_t size
        float* scores
        int64_t* places

    cdef struct Exclusion:
        pass

    cdef struct ScoredRows:
        const float* vectors
        int64_t first_place
        int64_t count
        const Exclusion* excluded
        int64_t excluded_count

    cdef cppclass Shortlists:
        Shortlists(ShortlistQueries&) except +raise_error
        void add(ScoredRows&, int) except +raise_error
        float greatest_norm()


def fill_shortlists(
    scores, places, queries, int32_t metric, float smallest_norm, blocks, int threads
):
    """Returns the greatest norm of a row. All tensors are contiguous.

    A block is its first place, its float32 rows, and int64 pairs of a query and an excluded place.
    """
    cdef ShortlistQueries asked
    asked.vectors = <float*>address(queries)
    asked.count, asked.width = queries.shape
    asked.metric, asked.smallest_norm = <Metric>metric, smallest_norm
    asked.size = scores.shape[1]
    asked.scores, asked.places = <float*>address(scores), <int64_t*>address(places)
    cdef unique_ptr[Shortlists] shortlists
    shortlists.reset(new Shortlists(asked))
    cdef ScoredRows block
    for first, rows, excluded in blocks:
        block.vectors, block.first_place, block.count = <float*>address(rows), first, rows.shape[0]
        block.excluded, block.excluded_count = <Exclusion*>address(excluded), excluded.shape[0]
        with nogil:
            shortlists.get().add(block, threads)
    return shortlists.get().greatest_norm()
