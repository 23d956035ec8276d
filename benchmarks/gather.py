"""200,000 random rows of a 4 GiB host table, beside `torch.index_select`."""

from collections.abc import Iterator

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, id_source, numbered_rows, speedup, take_turns


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    with ws.init(device="cpu") as comm:
        for row_bytes in (16, 128, 400, 512, 4096):
            yield _compare(comm, scale, row_bytes)


def _compare(comm: ws.Communicator, scale: Scale, row_bytes: int) -> Result:
    plain = numbered_rows(torch.empty(scale.of(2**32 // row_bytes), row_bytes // 4))
    table = ws.from_tensor(comm, plain)
    new_ids = id_source("uniform", len(plain), scale.of(200_000))
    ids = new_ids()
    assert table.gather(ids).equal(plain[ids])
    contenders = {"ours": table.gather, "torch": lambda ids: plain.index_select(0, ids)}
    seconds = take_turns(contenders, new_ids, scale.rounds)
    work = f"gather, {row_bytes}-byte rows, over index_select"
    return speedup(work, seconds, "ours", "torch", 6 if row_bytes >= 400 else 3.5)
