"""A gather of about 512 MB from a 4 GiB table on one GPU, beside `index_select` and a copy."""

from collections.abc import Callable, Iterator

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, numbered_rows, speedup, take_turns

CALLS = 10  # to each timing, which hides the cost of starting and of waiting


def run(scale: Scale) -> Iterator[Result]:
    with ws.init(device="cuda") as comm:
        for location, widths in (("cuda", (16, 128, 400, 512, 4096)), ("cpu", (128, 512))):
            for row_bytes in widths:
                yield from compare(comm, scale, location, row_bytes)


def compare(comm: ws.Communicator, scale: Scale, location: str, row_bytes: int) -> list[Result]:
    rows, count = scale.of(2**32 // row_bytes), scale.of(2**29 // max(row_bytes, 64))
    plain = numbered_rows(torch.empty(rows, row_bytes // 4, device=comm.device))
    table = ws.from_tensor(comm, plain, memory_type="continuous", memory_location=location)
    source = table.view()[:count]
    out = torch.empty_like(source, device=comm.device)

    def new_ids() -> torch.Tensor:
        return torch.randint(rows, (CALLS, count), device=comm.device)

    def repeated(call: Callable[[torch.Tensor], object]) -> Callable[[torch.Tensor], object]:
        def run_all(batches: torch.Tensor) -> None:
            for ids in batches:
                call(ids)
            comm.barrier()

        return run_all

    ids = new_ids()[0]
    assert table[ids].equal(plain[ids])
    contenders = {
        "ours": repeated(lambda ids: table.gather(ids, out=out)),
        "index_select": repeated(lambda ids: torch.index_select(plain, 0, ids, out=out)),
        "a copy": repeated(lambda ids: out.copy_(source, non_blocking=True)),
    }
    seconds = take_turns(contenders, new_ids, scale.rounds, comm.barrier)
    work = f"{CALLS} gathers from {location}, {row_bytes}-byte rows, over"
    peers = ("index_select", "a copy") if location == "cuda" else ("a copy",)
    return [speedup(f"{work} {peer}", seconds, "ours", peer, None) for peer in peers]
