"""What every row source does: mapped, exchanged, relayed, decoded and on disk, bare and cached."""

import numpy as np
import pytest
import torch

import wholestore as ws
from support.quantized import round_trip
from support.values import assert_same, random_ids, random_rows
from wholestore.memory.rows import ABSENT, ABSENT_ID, NEGATIVE
from wholestore.table.front.cache_policy import prepare_for_training
from wholestore.table.front.whole_tensor import table_of
from wholestore.table.sources.source import CallPlan, Write


def carry_out(table, ask):
    with table.job.vote("test") as vote:
        ask(table.source, plan := CallPlan(vote))
        plan.prepare()
    plan.start()()


def check_reads(comm, table, full):
    ids = random_ids(60, 40, seed=comm.rank)
    ids[::5], ids[1::5] = ABSENT_ID, -3
    expected = torch.where(ids[:, None] == ABSENT_ID, 7.0, 0.0).repeat(1, 4)
    expected[ids >= 0] = full[ids[ids >= 0]]
    for _ in range(3):  # a cache admits a row when it comes again
        out, wanted = torch.full((40, 4), 7.0, device=comm.device), ids.to(comm.device)
        carry_out(table, lambda s, plan: s.read(wanted, out, ABSENT | NEGATIVE, plan))  # noqa: B023
        assert_same(out, expected)
    comm.barrier()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("cache", [None, "at the reader", "for training"])
def test_a_source_fills_the_rows_that_it_is_asked_for_and_sees_writes(comm, place, cache):
    full, policy = random_rows(60, 4), cache and ws.CachePolicy(rows=32)
    table = table_of(ws.from_tensor(comm, full, **place.options, cache_policy=policy), "t")
    if cache == "for training":
        prepare_for_training(table, "test")
    check_reads(comm, table, full)
    own = torch.arange(comm.rank, 60, 3, device=comm.device)
    for adds in (False, True):
        values = random_rows(60, 4, seed=1 + adds)
        write = Write(own, values.to(comm.device)[own], adds)
        carry_out(table, lambda source, plan, write=write: source.write(write, plan))
        full = full + values if adds else values
        comm.barrier()
        check_reads(comm, table, full)


@pytest.mark.parametrize("form", ["chunked", "distributed", "disk"])
def test_a_frozen_source_fills_the_rows_that_it_is_asked_for(comm, form, tmp_path):
    full = random_rows(60, 4)
    if form == "disk":
        np.save(path := tmp_path / f"{comm.rank}.npy", full.numpy())
        frozen = ws.from_files(comm, path, memory_location="disk")
    else:
        frozen = ws.from_tensor(comm, full, memory_type=form).quantize("int8")
        full = round_trip(full, "int8")
    for policy in None, ws.CachePolicy(rows=32):
        frozen.set_cache_policy(policy)
        check_reads(comm, table_of(frozen, "t"), full)
