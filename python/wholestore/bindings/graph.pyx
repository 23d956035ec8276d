"""Sampling graphs, and shuffling seeds."""

from libc.stdint cimport int64_t, uint64_t

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Backend, Call, address, begin, id_view, random_state
from wholestore.bindings.rows cimport TableView


cdef class Hop:
    """Samples the neighbours of `nodes`, which stand in the batch from `first_position` on."""

    cdef Backend backend
    cdef core.Frontier frontier
    cdef core.Fanout fanout
    cdef object keep

    def __init__(
        self,
        Backend backend,
        nodes,
        ranges,
        int64_t first_position,
        int64_t fanout,
        bint replace,
        TableView weights=None,
    ):
        self.backend = backend
        self.keep = (nodes, ranges, weights)
        if weights is not None:
            self.frontier.weights = weights.view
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


def induce(Backend backend, nodes, sets, starts, ranges, TableView sources, offsets, edges=None):
    """Writes `offsets`, or with those the three rows of `edges`: places, neighbours and centres."""
    cdef core.NodeSets members
    members.nodes = <int64_t*>address(nodes)
    members.sets = <int64_t*>address(sets)
    members.starts = <int64_t*>address(starts)
    members.ranges = <int64_t*>address(ranges)
    members.count = nodes.numel()
    members.parts = (offsets.numel() - 1) // max(members.count, 1)
    members.sources = sources.view
    cdef core.InducedEdges out
    out.offsets = <int64_t*>address(offsets)
    if edges is not None:
        if edges.numel() == 0:
            return
        out.edges = <int64_t*>address(edges[0])
        out.neighbours = <int64_t*>address(edges[1])
        out.centres = <int64_t*>address(edges[2])
    cdef Call call = begin(backend)
    while call.pending():
        with nogil:
            call.needed = backend.native.induce(members, out, call.execution)


def draw_below(uint64_t count, uint64_t seed, uint64_t subsequence, indices):
    """Replaces each index with a random number below `count` that depends on no other index."""
    cdef int64_t* values = <int64_t*>address(indices)
    cdef int64_t i, wanted = indices.numel()
    cdef core.RandomState state = random_state(seed, subsequence)
    with nogil:
        for i in range(wanted):
            values[i] = core.keyed_draw(state, values[i], count)


def permute(int64_t count, uint64_t seed, uint64_t subsequence, int64_t first, out):
    """Fills `out` with the places from `first` on in a keyed shuffle of range(count)."""
    cdef int64_t* places = <int64_t*>address(out)
    cdef int64_t index, wanted = out.numel()
    cdef core.Permutation* shuffle = new core.Permutation(count, random_state(seed, subsequence))
    with nogil:
        for index in range(wanted):
            places[index] = shuffle[0][first + index]
    del shuffle
