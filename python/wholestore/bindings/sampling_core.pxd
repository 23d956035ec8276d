# Declarations of the C++ core's sampling.

from libc.stdint cimport int32_t, int64_t, uint16_t, uint64_t
from libcpp cimport bool
from libcpp.vector cimport vector

from wholestore.bindings.core cimport (
    Execution, IdView, PartitionView, RandomState, TableView, raise_error
)


cdef extern from "common/sampling.hpp" namespace "wholestore" nogil:
    cdef cppclass Relation:
        TableView offsets, sources, edge_ids, weights, times
        int64_t first_node, first_edge, window

    cdef cppclass Choice:
        int32_t fanout
        uint16_t relation
        bool replace, weighted, timed, latest

    cdef cppclass Request:
        pass

    cdef cppclass Count:
        int64_t value

    cdef cppclass Frontier:
        Relation relation
        Choice choice
        RandomState state
        const int64_t* nodes
        const int64_t* groups
        const int64_t* times
        Count begin, end
        const int64_t* positions
        const int64_t* ranges
        const int64_t* slots
        const Request* requests
        const Relation* relations

    cdef cppclass HiddenEdges:
        const int64_t* targets
        const int64_t* sources
        int64_t count

    cdef cppclass Picks:
        int64_t* neighbours
        int64_t* edge_ids
        int32_t* centres
        int64_t* offsets
        int64_t stride, capacity
        int64_t* end
        int64_t* wanted

    cdef cppclass NodeList:
        int64_t* nodes
        int64_t* groups
        int64_t capacity, graph_nodes, first_frontier
        IdView known
        const int64_t* known_groups

    cdef cppclass EdgeList:
        int64_t* index
        int64_t* ids
        int64_t capacity
        int source, target
        HiddenEdges hidden

    cdef cppclass SampleStep:
        int hop, edge_list
        Frontier frontier

    cdef cppclass SampleJob:
        vector[NodeList] nodes
        vector[EdgeList] edges
        vector[SampleStep] steps
        int64_t groups
        int64_t* counts
        int64_t* counters(size_t)

    int step_counters "wholestore::SampleStep::kCounters"
    int edges_counter "wholestore::SampleStep::kEdges"
    int nodes_counter "wholestore::SampleStep::kNodes"
    int wanted_counter "wholestore::SampleStep::kWanted"

    cdef cppclass Arrivals:
        IdView nodes
        Count end
        int64_t* positions

    cdef cppclass AddressedPart "wholestore::Addressing::Part":
        Frontier frontier
        PartitionView owners

    cdef cppclass Addressing:
        vector[AddressedPart] parts
        int64_t ranks
        Request* requests
        int64_t* slots
        int64_t* starts

    cdef cppclass NodeSets:
        const int64_t* nodes
        const int64_t* sets
        const int64_t* starts
        const int64_t* centre_sets
        const int64_t* ranges
        int64_t members, centres, parts
        TableView sources

    cdef cppclass InducedEdges:
        int64_t* offsets
        int64_t* edges
        int64_t* neighbours
        int64_t* centres

    RandomState relation_state(RandomState, uint64_t)


cdef extern from "common/walking.hpp" namespace "wholestore" nogil:
    cdef cppclass Walker:
        pass

    cdef cppclass WalkBias:
        double back, near, far

    cdef cppclass Walks:
        Relation relation
        WalkBias bias
        bool weighted
        uint64_t seed
        int64_t count, length
        const int64_t* starts
        int64_t* out
        Walker* walkers

    cdef cppclass Sampling:
        size_t draw(Frontier&, Picks&, Execution&) except +raise_error
        size_t sample(SampleJob&, Execution&) except +raise_error
        size_t address(Addressing&, Execution&) except +raise_error
        size_t relabel(NodeList&, Arrivals&, int64_t*, Execution&) except +raise_error
        size_t induce(NodeSets&, InducedEdges&, Execution&) except +raise_error
        void walk(Walks&, Execution&) except +raise_error
