"""Random walks. common/walking.hpp has their steps."""

import numbers

import torch

from wholestore.bindings.sampling import WALKER_WORDS, Walks
from wholestore.checks import MAX_IDS, seed_bits, whole_number
from wholestore.comm.transfer_chain import Parcel, TransferChain
from wholestore.device.host import CPU
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.graph.csc import Csc, EdgeTables, check_nodes
from wholestore.graph.edge_list import check_vector
from wholestore.table.front.arguments import ArrayLike, as_ids
from wholestore.tracing import traced

_OPERATION = "random_walks"
_MOST_BIAS = 100  # a step proposes edges until one is accepted, which takes longer with a bias
_STEPS, _PREVIOUS, _CURRENT, _CANDIDATE = range(1, 5)  # among a walker's words


@traced(_OPERATION)
def random_walks(
    csc: Csc, starts: ArrayLike, length: int, p: float, q: float, seed: int | None, weighted: bool
) -> torch.Tensor:
    """Collective if the graph is."""
    with csc.section(_OPERATION):
        with Explaining(_OPERATION):
            tables = EdgeTables(csc)
        runtime, exchanges = tables.offsets.runtime, tables.offsets.exchanges
        with (
            TransferChain(csc.job, _OPERATION, {}) if exchanges else Explaining(_OPERATION) as chain
        ):
            ids = runtime.upload(as_ids(starts, runtime, "starts"), torch.int64)
            check_vector("starts", ids.shape)
            check_nodes("starts", ids, csc.nodes)
            length = whole_number("length", length, 0, MAX_IDS)
            law = 1 / _bias("p", p), 1 / _bias("q", q), weighted and csc.weights is not None
            bits = draw_seed() if seed is None else seed_bits(seed)
            walks = Walks(tables.own() if exchanges else tables.whole(), *law, bits)
            out = runtime.empty((len(ids), length + 1), torch.int64)
            if chain is None:
                walks.run(runtime.backend, ids, out)
            else:
                _walk_at_owners(tables, chain, f"{tables.offsets.name}, {law}", walks, ids, out)
    runtime.hand_back(starts)
    return out


def draw_seed() -> int:
    """From this rank's torch generator."""
    return int(torch.randint(2**63 - 1, (), device=CPU))


def _bias(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}")
    if not 1 / _MOST_BIAS <= float(value) <= _MOST_BIAS:
        raise InvalidValueError(
            f"{name} must be from {1 / _MOST_BIAS} to {_MOST_BIAS}, not {value}"
        )
    return float(value)


def _walk_at_owners(
    tables: EdgeTables,
    chain: TransferChain,
    signature: str,
    walks: Walks,
    starts: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """In each round, a walker goes to the owner of the node that it needs, and comes back."""
    runtime, ranks, length = tables.offsets.runtime, tables.offsets.job.size, out.shape[1] - 1
    walkers = runtime.empty((len(starts), WALKER_WORDS), torch.int64)
    walks.set_up(runtime.backend, starts, walkers)
    rows = torch.arange(len(starts), device=runtime.device)
    out.fill_(-1)
    while True:
        out[rows, walkers[:, _STEPS]] = walkers[:, _CURRENT]
        needed = walkers[:, _CURRENT].where(walkers[:, _CANDIDATE] < 0, walkers[:, _PREVIOUS])
        ended = (walkers[:, _STEPS] == length) | (needed < 0)
        owners = (needed // tables.nodes_each).masked_fill_(ended, ranks)
        counts = torch.bincount(owners, minlength=ranks + 1).tolist()[:ranks]
        order = owners.argsort(stable=True)[: sum(counts)]
        rows, sent = rows[order], Parcel(walkers[order], counts)
        ((guests, hosted),), most = chain.transfer(signature, sent, number=len(rows))
        if most == 0:
            return
        walks.advance(runtime.backend, guests[: sum(hosted)])
        walkers = runtime.empty((len(rows), WALKER_WORDS), torch.int64)
        chain.transfer("walkers", Parcel(guests, hosted, walkers))
