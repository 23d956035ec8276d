"""Building graphs, sampling them and shuffling seeds."""

from libc.stdint cimport int64_t, uint64_t

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Backend, Call, address, begin, id_view, random_state


cdef class Hop:
    """Samples the neighbours of `nodes`, which stand in the batch from `first_position` on."""

    cdef Backend backend
    cdef core.Frontier frontier
    cdef core.Fanout fanout
    cdef object keep

    def __init__(
        self, Backend backend, nodes, ranges, int64_t first_position, int64_t fanout, bint replace
    ):
        self.backend = backend
        self.keep = (nodes, ranges)
        self.frontier.nodes = <int64_t*>address(nodes)
        self.frontier.ranges = <int64_t*>address(ranges)
        self.frontier.count = nodes.numel()
        self.frontier.first_position = first_position
        self.fanout.limit = fanout
        self.fanout.replace = replace

    def count_picks(self, offsets):
        cdef int64_t* out = <int64_t*>address(offsets)
        cdef Call call = begin(self.backend)
        while call.pending():
            with nogil:
                call.needed = self.backend.native.count_picks(
                    self.frontier, self.fanout, out, call.execution
                )

    def pick_edges(self, uint64_t seed, uint64_t subsequence, offsets, edges, centres):
        cdef core.RandomState state = random_state(seed, subsequence)
        cdef core.Picks picks
        picks.offsets = <int64_t*>address(offsets)
        picks.count = edges.numel()
        picks.edges = <int64_t*>address(edges)
        picks.centres = <int64_t*>address(centres)
        cdef Call call = begin(self.backend)
        with nogil:
            self.backend.native.pick_edges(self.frontier, self.fanout, state, picks, call.execution)


def relabel(Backend backend, nodes, int64_t known, int64_t graph_nodes, neighbours, positions, total):
    cdef core.Relabelling job
    job.nodes = <int64_t*>address(nodes)
    job.known = known
    job.graph_nodes = graph_nodes
    job.neighbours = id_view(neighbours)
    job.positions = <int64_t*>address(positions)
    job.total = <int64_t*>address(total)
    cdef Call call = begin(backend)
    while call.pending():
        with nogil:
            call.needed = backend.native.relabel(job, call.execution)


cdef core.NodeRange node_range(int64_t first_node, counters) except *:
    cdef core.NodeRange nodes
    nodes.first_node = first_node
    nodes.nodes = counters.numel()
    return nodes


cdef core.IdArray id_array(tensor) except *:
    cdef core.IdArray array
    array.data = address(tensor)
    array.count = tensor.numel()
    array.wide = tensor.element_size() == 8
    return array


def count_edges(int64_t first_node, targets, degrees):
    cdef core.NodeRange nodes = node_range(first_node, degrees)
    cdef core.IdView to = id_view(targets)
    cdef int64_t* counters = <int64_t*>address(degrees)
    with nogil:
        core.count_edges(nodes, to, counters)


def place_edges(int64_t first_node, sources, targets, int64_t first_id, cursors, columns, edge_ids):
    cdef core.NodeRange nodes = node_range(first_node, cursors)
    cdef core.IdView start = id_view(sources), to = id_view(targets)
    cdef int64_t* counters = <int64_t*>address(cursors)
    cdef core.IdArray neighbours = id_array(columns), numbers = id_array(edge_ids)
    with nogil:
        core.place_edges(nodes, start, to, first_id, counters, neighbours, numbers)


def permute(int64_t count, uint64_t seed, uint64_t subsequence, int64_t first, out):
    """Fills `out` with the places from `first` on in a keyed shuffle of range(count)."""
    cdef int64_t* places = <int64_t*>address(out)
    cdef int64_t index, wanted = out.numel()
    cdef core.Permutation* shuffle = new core.Permutation(count, random_state(seed, subsequence))
    with nogil:
        for index in range(wanted):
            places[index] = shuffle[0][first + index]
    del shuffle
