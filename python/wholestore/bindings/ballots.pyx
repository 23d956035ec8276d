"""A vote's message is int64 words: a digest, numbers, and lists with a count for each rank."""

from libc.stdint cimport int64_t
from libcpp.vector cimport vector


def encode_ballot(int64_t digest, numbers, counts):
    cdef vector[int64_t] words
    words.push_back(digest)
    for number in numbers:
        words.push_back(number)
    for by_rank in counts:
        for count in by_rank:
            words.push_back(count)
    return (<char*>words.data())[: 8 * words.size()]


def tally_ballots(list ballots, Py_ssize_t numbers, Py_ssize_t rank):
    """The greatest of each number, and the counts for `rank`. None if the calls differ."""
    cdef vector[const int64_t*] words
    cdef bytes ballot
    cdef Py_ssize_t size = len(ballots[0]), place, sender, ranks = len(ballots)
    cdef int64_t most
    for ballot in ballots:
        words.push_back(<const int64_t*><const char*>ballot)
        if len(ballot) != size or words.back()[0] != words[0][0]:
            return None
    greatest, counts = [], []
    for place in range(1, 1 + numbers):
        most = words[0][place]
        for sender in range(1, ranks):
            most = max(most, words[sender][place])
        greatest.append(most)
    for place in range(1 + numbers + rank, size // 8, ranks):
        counts.append([words[sender][place] for sender in range(ranks)])
    return greatest, counts
