"""Pooled lookups in quantized tables, against those in tables of the decoded numbers."""

import pytest
import torch

import wholestore as ws
from support.quantized import round_trip
from support.values import assert_same, random_ids, random_rows
from wholestore.table.codecs import FORMATS, Quantized

ROWS = 40
IDS, OFFSETS = random_ids(ROWS, 50, seed=0), torch.tensor([0, 0, 1, 5, 12, 12, 43, 50])


def small_and_plain(comm, name, *shape, **options):
    full = random_rows(ROWS, *shape) * random_rows(ROWS, *[1] * len(shape), seed=1).exp()
    decoded = round_trip(full.flatten(1), name).view(full.shape)
    return ws.from_tensor(comm, full, **options).quantize(name), ws.from_tensor(comm, decoded)


def frozen_bag(table, **options):
    return ws.EmbeddingBag(table, **options).requires_grad_(False)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", FORMATS)
def test_every_mode_and_width_pools_straight_from_the_codes(comm, name):
    weights, padding = random_rows(len(IDS), seed=2), int(IDS[0])
    for width in (1, 4, 7, 64, 520, 1027):
        tables = small_and_plain(comm, name, width)
        for mode, factors in [("sum", None), ("mean", None), ("max", None), ("sum", weights)]:
            bags = [frozen_bag(table, mode=mode, padding_idx=padding) for table in tables]
            with pytest.MonkeyPatch.context() as patch:
                patch.delattr(Quantized, "decode")
                assert_same(*(bag(IDS, OFFSETS, factors) for bag in bags))


@pytest.mark.ranks(1)
def test_int8_rows_that_add_up_in_registers_give_the_bits_of_their_floats(comm):
    for width in (16, 32, 64, 128):
        tables = small_and_plain(comm, "int8", width)
        for mode, ids in [("sum", IDS), ("mean", IDS), ("sum", IDS.int())]:
            assert_same(*(frozen_bag(table, mode=mode)(ids, OFFSETS) for table in tables))


def test_weights_take_their_gradient_in_every_memory_type(comm, place):
    results, ids = [], (IDS + comm.rank) % ROWS
    for table in small_and_plain(comm, "int4", 3, 5, **place.options):
        weights = random_rows(len(ids), seed=2).requires_grad_()
        rows = frozen_bag(table, mode="sum", padding_idx=int(IDS[3]))(ids, OFFSETS, weights)
        rows.square().sum().backward()
        results.append((rows.detach(), weights.grad))
    for ours, plain in zip(*results, strict=True):
        assert_same(ours, plain)


def test_a_collection_mixes_formats_widths_and_plain_tables(comm):
    kinds = [("int8", 8), ("int8", 3), ("int4", 8), ("int4", 7), ("fp8", 12), ("fp8", 256)]
    pairs = [small_and_plain(comm, *kind, memory_type="chunked") for kind in kinds]
    pairs.insert(3, (pairs[0][1], pairs[0][1]))
    results = []
    for tables in zip(*pairs, strict=True):
        modules = {f"bag{n}": frozen_bag(table) for n, table in enumerate(tables)}
        features = dict.fromkeys(modules, (IDS, OFFSETS)) | {"rows": IDS.view(5, 10)}
        modules["rows"] = ws.Embedding(tables[4]).requires_grad_(False)
        results.append(ws.EmbeddingCollection(modules)(features))
    for feature, rows in results[0].items():
        assert_same(rows, results[1][feature])


@pytest.mark.ranks(1)
def test_an_id_past_the_end_is_named(comm):
    bag = frozen_bag(small_and_plain(comm, "int8", 8)[0])
    with pytest.raises(ws.InvalidIdError, match=f"id {ROWS} "):  # noqa: PT012
        bag([[1, ROWS]])
        comm.barrier()  # a GPU may raise as late as this
