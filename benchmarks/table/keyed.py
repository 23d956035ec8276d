"""Keyed tables of 4M rows of 64 floats, 1M keys a call, beside a plain table."""

from collections.abc import Callable, Iterator

import torch

import wholestore as ws
from benchmarks.gpu.turns import Call, seconds_per_call
from benchmarks.measure import Result, Scale, numbered_rows, proc_bytes, slowdown
from wholestore.bindings.memory import trim_buffers

WIDTH = 64
ODD = -0x61C8864680B583EB

# From a row's number to its key.
PATTERNS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "random": lambda ids: ((mixed := ids * ODD) ^ (mixed >> 32 & 2**32 - 1)) * ODD,
    "consecutive": lambda ids: ids,
    "multiples of 2^32": lambda ids: ids << 32,
}


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    with ws.init(device="cpu") as comm:
        yield from compare(comm, scale, scale.of(4_000_000))


def compare(comm: ws.Communicator, scale: Scale, rows: int) -> Iterator[Result]:
    """On the communicator's device."""
    count = scale.of(1_000_000)
    yield _bytes_for_a_key(comm, rows)
    keyed, plain = _filled(comm, rows, "random"), _plain(comm, rows)
    out = torch.empty(count, WIDTH, device=comm.device)

    def timed(
        contenders: dict[str, Call], other: Callable[[torch.Tensor], torch.Tensor] = torch.clone
    ) -> dict[str, list[float]]:
        """Each is given ids, and beside them their keys and some `other` ones."""

        def new_ids() -> torch.Tensor:
            ids = torch.randint(rows, (count,), device=comm.device)
            return torch.stack([ids, PATTERNS["random"](ids), other(ids)])

        return seconds_per_call(comm, scale, contenders, new_ids, 1 if out.is_cpu else 10)

    def gather(table: ws.WholeTensor, form: int) -> Call:
        return lambda ids: table.gather(ids[form], out=out)

    ids = torch.randint(rows, (1000,), device=comm.device)
    assert keyed[PATTERNS["random"](ids)].equal(plain[ids])
    seconds = timed({"keyed": gather(keyed, 1), "plain": gather(plain, 0)})
    result = slowdown("time of a keyed gather, over a plain one", seconds, "keyed", "plain", 1.5)
    yield result._replace(
        detail=f"{result.detail}, {count / min(seconds['keyed']) / 1e6:,.0f}M keys/s"
    )
    for pattern in list(PATTERNS)[1:]:
        other = _filled(comm, rows, pattern)
        seconds = timed(
            {"regular": gather(other, 2), "random": gather(keyed, 1)}, PATTERNS[pattern]
        )
        yield slowdown(
            f"time for {pattern} as keys, over random", seconds, "regular", "random", 1.05
        )
        other.close()

    count //= 10
    full = _filled(comm, rows, "random", capacity=rows)
    gradient = torch.ones(count, WIDTH, device=comm.device)
    steps = {"plain": _trainer(plain, gradient), "keyed": _trainer(keyed, gradient)}
    evicting = _trainer(full, gradient)

    def a_tenth_new(ids: torch.Tensor) -> torch.Tensor:
        new = torch.randint(2**62, (count // 10,), device=comm.device)
        return torch.cat([full.local_keys()[ids[len(new) :]], new])

    seconds = timed(
        {
            "plain": lambda ids: steps["plain"](ids[0]),
            "keyed": lambda ids: steps["keyed"](ids[1]),
            "evicting": lambda ids: evicting(ids[2]),
        },
        a_tenth_new,
    )
    yield slowdown("time of a lookup and SGD step, over plain", seconds, "keyed", "plain", None)
    yield slowdown("the same, full and with a tenth of new keys", seconds, "evicting", "plain", 2)


def _plain(comm: ws.Communicator, rows: int) -> ws.WholeTensor:
    table = ws.create_tensor(comm, "continuous", comm.device.type, torch.float32, [rows, WIDTH])
    numbered_rows(table.local())
    return table


def _filled(
    comm: ws.Communicator, rows: int, pattern: str, capacity: int | None = None
) -> ws.KeyedTensor:
    table = ws.create_keyed_tensor(comm, comm.device.type, torch.float32, WIDTH, capacity=capacity)
    for ids in torch.arange(rows, device=comm.device).tensor_split(40):
        table.scatter(ids[:, None].float().expand(-1, WIDTH), PATTERNS[pattern](ids))
    return table


def _trainer(table: ws.WholeTensor, gradient: torch.Tensor) -> Call:
    optimizer = ws.optim.SGD(embedding := ws.Embedding(table))

    def step(ids: torch.Tensor) -> None:
        embedding(ids).backward(gradient)
        optimizer.step()

    return step


def _bytes_for_a_key(comm: ws.Communicator, rows: int) -> Result:
    """The most over the second half of a table's growth, with a capacity, as the system counts."""
    device = comm.device
    _filled(comm, rows // 100, "random", capacity=rows).close()  # a GPU loads kernels on first use
    parts, before = torch.arange(rows, device=device).tensor_split(100), _bytes_in_use(comm)
    table = ws.create_keyed_tensor(comm, device.type, torch.float32, WIDTH, capacity=rows)
    found = []
    for ids in parts:
        table.scatter(torch.ones(len(ids), WIDTH, device=device), PATTERNS["random"](ids))
        table.local()[::16, 0].sum()  # rows that were mapped anew count only once they are read
        found.append((_bytes_in_use(comm) - before) / len(table) - 4 * WIDTH)
    table.close()
    least, most = min(found[50:]), max(found[50:])
    return Result("most bytes for a key, beyond its row", most, 48, f"least {least:.1f}", True)


def _bytes_in_use(comm: ws.Communicator) -> int:
    """Without temporaries that wait to be used again."""
    comm.barrier()
    if comm.device.type == "cpu":
        trim_buffers()
        return proc_bytes("self/status", "RssShmem") + proc_bytes("self/status", "RssAnon")
    torch.cuda.empty_cache()
    return -torch.cuda.mem_get_info()[0]
