"""Lookups that pool bags of ids as they read them."""

from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from wholestore.bindings cimport core
from wholestore.bindings.backend cimport Backend, Call, address, address_or_null, begin, id_view
from wholestore.bindings.rows cimport TableView


MODES = {
    "none": <int>core.Pooling.none,
    "sum": <int>core.Pooling.sum,
    "mean": <int>core.Pooling.mean,
    "max": <int>core.Pooling.max,
}


def pool(Backend backend, lookups):
    """Each lookup has the attributes of a PooledLookup, with tensors or None for its pointers.

    It also has the `codec` of a quantized table, or None.
    """
    cdef vector[core.PooledLookup] native
    cdef core.PooledLookup* made
    cdef TableView table
    lookups = tuple(lookups)
    native.resize(len(lookups))
    for index, lookup in enumerate(lookups):
        made, table = &native[index], lookup.table
        made.table, made.tally = table.view, table.tally
        if lookup.codec is not None:
            made.codec = <core.Codec><int32_t>lookup.codec.kind
            made.coded_width = lookup.codec.width
        made.ids, made.id_bound = id_view(lookup.ids), lookup.id_bound
        made.slots = <int32_t*>address_or_null(lookup.slots)
        if lookup.offsets is not None:
            made.offsets = id_view(lookup.offsets)
        made.bags, made.bag_size, made.padding = lookup.bags, lookup.bag_size, lookup.padding
        made.weights = address_or_null(lookup.weights)
        made.pooling = <core.Pooling><int32_t>MODES[lookup.mode]
        made.out = <core.byte*>address(lookup.out)
        made.trained_ids = <int64_t*>address_or_null(lookup.trained_ids)
        made.bag_of = <int32_t*>address_or_null(lookup.bag_of)
        made.sizes = <int32_t*>address_or_null(lookup.sizes)
        made.winners = <int32_t*>address_or_null(lookup.winners)
    cdef Call call = begin(backend)
    with nogil:
        backend.native.pool(native, call.execution)
