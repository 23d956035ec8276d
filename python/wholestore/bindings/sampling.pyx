"""Sampling graphs. common/sampling.hpp describes the arrays, which are int64 unless it says so."""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.vector cimport vector

from wholestore.bindings cimport sampling_core as core
from wholestore.bindings.backend cimport Backend, Call, Gpu, address, begin, id_view, random_state
from wholestore.bindings.core cimport Divider64, Element, TableView as NativeTable, byte
from wholestore.bindings.rows cimport TableView

REQUEST_WORDS = sizeof(core.Request) // 8
WALKER_WORDS = sizeof(core.Walker) // 8

cdef int64_t _TOO_MANY = 2**31  # for one batch. Bounds stop there, so that they cannot overflow


cdef inline int64_t* words(tensor) except? NULL:
    if tensor is None:
        return NULL
    return <int64_t*>address(tensor)


cdef inline core.Sampling* sampling(Backend backend) noexcept nogil:
    return <core.Sampling*>backend.native


cdef class Relation:
    cdef core.Relation native
    cdef object keep

    def __init__(
        self,
        TableView offsets=None,
        TableView sources=None,
        TableView edge_ids=None,
        TableView weights=None,
        TableView times=None,
        int64_t first_node=0,
        int64_t first_edge=0,
        int64_t window=0,
    ):
        self.keep = (offsets, sources, edge_ids, weights, times)
        if offsets is not None:
            self.native.offsets = offsets.view
        if sources is not None:
            self.native.sources = sources.view
        if edge_ids is not None:
            self.native.edge_ids = edge_ids.view
        if weights is not None:
            self.native.weights = weights.view
        if times is not None:
            self.native.times = times.view
        self.native.first_node, self.native.first_edge = first_node, first_edge
        self.native.window = window

    @staticmethod
    def of_answers(rows):
        """Each row has a source, and perhaps an edge id."""
        cdef Relation self = Relation.__new__(Relation)
        cdef NativeTable* table = &self.native.sources
        self.keep = rows
        table.base, table.element = <byte*>address(rows), <Element>_int64_element
        table.rows, table.row_bytes = rows.shape[0], 8 * rows.shape[1]
        self.native.edge_ids = table[0]
        self.native.edge_ids.base += table.row_bytes - 8
        return self

    def __bytes__(self):
        return (<char*>&self.native)[:sizeof(self.native)]


cdef extern from *:
    int _int64_element "static_cast<int>(wholestore::Element::i64)"


cdef class Frontier:
    """Each method that changes it returns it, and keeps the tensors alive."""

    cdef core.Frontier native
    cdef list keep

    def __init__(self, Relation relation=None):
        self.keep = [relation]
        if relation is not None:
            self.native.relation = relation.native

    def choosing(
        self,
        int relation,
        int32_t fanout,
        state,
        bint replace=False,
        bint weighted=False,
        times=None,
        bint latest=False,
    ):
        self.native.state = core.relation_state(random_state(state[0], state[1]), relation)
        self.native.choice.relation, self.native.choice.fanout = relation, fanout
        self.native.choice.replace, self.native.choice.weighted = replace, weighted
        self.native.choice.timed, self.native.choice.latest = times is not None, latest
        self.native.times = words(times)
        self.keep.append(times)
        return self

    def over(self, nodes, groups=None, int64_t first=0, positions=None):
        """The nodes from `first` on, or those at `positions`, of which there must be some."""
        self.native.nodes, self.native.groups = words(nodes), words(groups)
        self.native.positions = words(positions)
        self.native.begin.value = first if positions is None else 0
        self.native.end.value = (nodes if positions is None else positions).numel()
        self.keep.append((nodes, groups, positions))
        return self

    def within(self, ranges, slots=None, int64_t first_slot=0):
        self.native.ranges, self.native.slots = words(ranges), words(slots) + first_slot
        self.keep.append((ranges, slots))
        return self

    def of_requests(self, requests, int64_t count, relations):
        """The first `count`. `relations` holds the bytes of a Relation for each edge type."""
        self.native.requests = <core.Request*>address(requests)
        self.native.relations = <core.Relation*>address(relations)
        self.native.end.value = count
        self.keep.append((requests, relations))
        return self

    def __len__(self):
        return self.native.end.value - self.native.begin.value


def draw(Backend backend, Frontier frontier, rows, offsets, centres=None):
    """Gives each pick a row, with its source and perhaps its edge id, if they all fit.

    `offsets` has an entry for each item, the number of picks, and two entries of scratch.
    """
    cdef core.Picks picks
    picks.neighbours, picks.offsets = words(rows), words(offsets)
    picks.capacity, picks.stride = rows.shape
    picks.edge_ids = picks.neighbours + 1 if picks.stride > 1 else NULL
    picks.centres = <int32_t*>words(centres)
    picks.end = picks.offsets + len(frontier) + 1
    picks.wanted = picks.end + 1
    cdef Call call = begin(backend)
    while call.pending():
        with nogil:
            call.needed = sampling(backend).draw(frontier.native, picks, call.execution)


cdef class SampleJob:
    """Adds hops to a batch. It does its sums here, since they would take Python longer than a
    small sample takes the core.
    """

    cdef core.SampleJob native
    cdef vector[int64_t] most_edges, counts
    cdef list keep
    cdef bint grouped, with_ids

    def __init__(self, topology, nodes, int64_t groups, bint with_ids, hidden):
        """`nodes` are those so far. `hidden` has 2 x E for some edge types."""
        cdef core.NodeList* known
        cdef core.EdgeList* edges
        self.native.groups, self.with_ids, self.keep = groups, with_ids, [nodes, hidden]
        for node_set, (ids, its_groups, counts) in zip(topology.nodes, nodes, strict=True):
            known = &self.native.nodes.emplace_back()
            known.graph_nodes, known.known = node_set.size, id_view(ids)
            known.known_groups, self.grouped = words(its_groups), its_groups is not None
            known.first_frontier = known.known.count - counts[-1]
        for edge_set in topology.edges:
            edges = &self.native.edges.emplace_back()
            edges.source, edges.target = edge_set.source, edge_set.target
        self.most_edges.resize(self.native.edges.size())
        for kind, ends in hidden.items():
            edges = &self.native.edges[kind]
            edges.hidden.count, edges.hidden.sources = ends.shape[1], words(ends)
            edges.hidden.targets = edges.hidden.sources + edges.hidden.count

    cpdef add_step(self, int hop, int edge_list, Frontier frontier, int64_t most):
        """A draw that gives at most so many edges."""
        cdef core.SampleStep* added = &self.native.steps.emplace_back()
        added.hop, added.edge_list, added.frontier = hop, edge_list, frontier.native
        self.most_edges[edge_list] += min(most, _TOO_MANY)
        self.keep.append(frontier)

    def add_hops(self, fanouts, frontier_of):
        """All draws that can find an edge. `frontier_of(edge type, fanout)` makes each."""
        cdef vector[int64_t] frontier, found
        cdef core.EdgeList* edges
        cdef int64_t fanout, most
        cdef size_t kind
        for nodes in self.native.nodes:
            frontier.push_back(nodes.known.count - nodes.first_frontier)
        for hop, its_fanouts in enumerate(fanouts):
            found.assign(frontier.size(), 0)
            for kind, fanout in enumerate(its_fanouts):
                edges = &self.native.edges[kind]
                if fanout and frontier[edges.target]:
                    most = frontier[edges.target] * fanout if fanout > 0 else _TOO_MANY
                    most = min(most, _TOO_MANY)
                    found[edges.source] += most
                    self.add_step(hop, kind, frontier_of(kind, fanout), most)
            for kind in range(found.size()):
                frontier[kind] = min(found[kind], self.keys(kind), _TOO_MANY)

    @property
    def most(self):
        """The edges of each type that the steps can give."""
        return self.most_edges

    def make_room(self, list room):
        """For so many edges of each type. Gives the most nodes of a type, and the words needed."""
        cdef vector[int64_t] found = vector[int64_t](self.native.nodes.size())
        cdef int64_t longest = 0, node_words = 0, edge_words = 0
        cdef core.NodeList* nodes
        cdef size_t kind
        for kind in range(self.native.edges.size()):
            self.native.edges[kind].capacity = room[kind]
            found[self.native.edges[kind].source] += self.native.edges[kind].capacity
            edge_words += (2 + self.with_ids) * self.native.edges[kind].capacity
        for kind in range(found.size()):
            nodes = &self.native.nodes[kind]
            nodes.capacity = nodes.known.count + min(found[kind], self.keys(kind))
            longest = max(longest, nodes.capacity)
            node_words += (1 + self.grouped) * (nodes.capacity + 1)
        return longest, node_words, edge_words

    def run(self, Backend backend, node_words, edge_words, empty):
        """Waits for the edges that each type wanted room for. None if a known node was bad.

        `empty(shape, dtype)` gives a tensor on the device.
        """
        self.lay_out(words(node_words), words(edge_words))
        self.counts.resize(self.native.steps.size() * core.step_counters + 1)
        on_device = None
        if isinstance(backend, Gpu):
            on_device = empty((self.counts.size(),), node_words.dtype)
        self.native.counts = self.counts.data() if on_device is None else words(on_device)
        cdef Call call = begin(backend)
        while call.pending():
            with nogil:
                call.needed = sampling(backend).sample(self.native, call.execution)
        if on_device is not None:
            self.counts = on_device.tolist()
            self.native.counts = self.counts.data()
        if self.counts.back():
            return None

        cdef vector[int64_t] wanted = vector[int64_t](self.native.edges.size()), ends = wanted
        cdef size_t step, kind
        for step in range(self.native.steps.size()):
            kind = self.native.steps[step].edge_list
            wanted[kind] += self.native.counters(step)[core.wanted_counter] - ends[kind]
            ends[kind] = self.native.counters(step)[core.edges_counter]
        return wanted

    def results(self, int hops):
        """For the nodes and for the edges: each type's new ones by hop, and how the words divide.

        Each column of a type takes a used part and then an unused one.
        """
        cdef vector[int64_t] node_ends, edge_ends = vector[int64_t](self.native.edges.size())
        cdef size_t step, kind, source
        cdef int64_t* counters
        cdef int64_t used, spare
        for nodes in self.native.nodes:
            node_ends.push_back(nodes.known.count)
        cdef list new_nodes = [[0] * hops for _ in range(node_ends.size())], node_sizes = []
        cdef list new_edges = [[0] * hops for _ in range(edge_ends.size())], edge_sizes = []
        for step in range(self.native.steps.size()):
            hop, kind = self.native.steps[step].hop, self.native.steps[step].edge_list
            source, counters = self.native.edges[kind].source, self.native.counters(step)
            new_edges[kind][hop] += counters[core.edges_counter] - edge_ends[kind]
            new_nodes[source][hop] += counters[core.nodes_counter] - node_ends[source]
            edge_ends[kind] = counters[core.edges_counter]
            node_ends[source] = counters[core.nodes_counter]
        for kind in range(node_ends.size()):
            used, spare = node_ends[kind], self.native.nodes[kind].capacity + 1 - node_ends[kind]
            node_sizes += [used, spare] * (1 + self.grouped)
        for kind in range(edge_ends.size()):
            used, spare = edge_ends[kind], self.native.edges[kind].capacity - edge_ends[kind]
            edge_sizes += [2 * used, 2 * spare, used, spare][: 2 + 2 * self.with_ids]
        return new_nodes, node_sizes, new_edges, edge_sizes

    cdef int64_t keys(self, size_t kind) noexcept:
        return self.native.nodes[kind].graph_nodes * self.native.groups

    cdef void lay_out(self, int64_t* next_node, int64_t* next_edge) noexcept:
        cdef core.NodeList* nodes
        cdef core.EdgeList* edges
        cdef size_t kind
        for kind in range(self.native.nodes.size()):
            nodes = &self.native.nodes[kind]
            nodes.nodes = next_node
            nodes.groups = next_node + nodes.capacity + 1 if self.grouped else NULL
            next_node += (1 + self.grouped) * (nodes.capacity + 1)
        for kind in range(self.native.edges.size()):
            edges = &self.native.edges[kind]
            edges.index = next_edge
            edges.ids = next_edge + 2 * edges.capacity if self.with_ids else NULL
            next_edge += (2 + self.with_ids) * edges.capacity


cdef class Walks:
    """`back` and `far` weigh a step against one to a neighbour of the node before."""

    cdef core.Walks native
    cdef Relation keep

    def __init__(self, Relation relation, double back, double far, bint weighted, uint64_t seed):
        cdef double most = max(back, 1.0, far)
        self.native.bias.back, self.native.bias.far = back / most, far / most
        self.native.bias.near, self.native.weighted, self.native.seed = 1 / most, weighted, seed
        self.native.relation, self.keep = relation.native, relation

    def run(self, Backend backend, starts, out):
        self.native.length = out.shape[1] - 1
        self.launch(backend, len(starts), words(starts), words(out), NULL)

    def set_up(self, Backend backend, starts, walkers):
        self.launch(backend, len(starts), words(starts), NULL, words(walkers))

    def advance(self, Backend backend, walkers):
        self.launch(backend, len(walkers), NULL, NULL, words(walkers))

    cdef launch(self, Backend backend, int64_t count, int64_t* starts, int64_t* out, void* walkers):
        self.native.count, self.native.starts, self.native.out = count, starts, out
        self.native.walkers = <core.Walker*>walkers
        cdef Call call = begin(backend)
        with nogil:
            sampling(backend).walk(self.native, call.execution)


def address_requests(Backend backend, list parts, requests, slots, starts):
    """Each part is a frontier, and the nodes that each rank owns."""
    cdef core.Addressing job
    cdef core.AddressedPart* part
    cdef Frontier frontier
    for frontier, nodes_each in parts:
        part = &job.parts.emplace_back()
        part.frontier, part.owners.shard_rows = frontier.native, Divider64(nodes_each)
    job.ranks = starts.numel() - 1
    job.requests = <core.Request*>address(requests)
    job.slots, job.starts = words(slots), words(starts)
    cdef Call call = begin(backend)
    while call.pending():
        with nogil:
            call.needed = sampling(backend).address(job, call.execution)


def relabel(Backend backend, known, neighbours, int64_t graph_nodes, nodes, positions, total):
    """`nodes` has room for the known nodes, the neighbours and one more."""
    cdef core.NodeList grown
    grown.nodes, grown.capacity, grown.graph_nodes = words(nodes), nodes.numel() - 1, graph_nodes
    grown.known = id_view(known)
    cdef core.Arrivals arrivals
    arrivals.nodes, arrivals.positions = id_view(neighbours), words(positions)
    arrivals.end.value = arrivals.nodes.count
    cdef int64_t* length = words(total)
    cdef Call call = begin(backend)
    while call.pending():
        with nogil:
            call.needed = sampling(backend).relabel(grown, arrivals, length, call.execution)


def induce(
    Backend backend, nodes, sets, starts, centre_sets, ranges, TableView sources, offsets, edges=None
):
    """Writes `offsets`, or with those the three rows of `edges`: places, members and centres."""
    cdef core.NodeSets given
    given.nodes, given.sets, given.starts = words(nodes), words(sets), words(starts)
    given.centre_sets, given.ranges = words(centre_sets), words(ranges)
    given.members, given.centres = nodes.numel(), centre_sets.numel()
    given.parts = (offsets.numel() - 1) // max(given.centres, 1)
    given.sources = sources.view
    cdef core.InducedEdges out
    out.offsets = words(offsets)
    if edges is not None:
        if edges.numel() == 0:
            return
        out.edges, out.neighbours, out.centres = words(edges[0]), words(edges[1]), words(edges[2])
    cdef Call call = begin(backend)
    while call.pending():
        with nogil:
            call.needed = sampling(backend).induce(given, out, call.execution)
