"""Bringing gradients to a rank that owns their tables whole: the ids, and one row for each bag."""

import math
from collections.abc import Sequence

import torch

from wholestore.comm.transport import Payload
from wholestore.comm.vote import Vote
from wholestore.exchange.bags import BagOwners, BagRoute, BagTransfer
from wholestore.exchange.push import EVERY_ID_WINS, BagRows, Gradients, Grouped, Push
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import Rows


class BagPush(Push):
    """`known` is the route of the one lookup that the gradients are of, if it has left one."""

    def __init__(self, owners: BagOwners, gradients: Gradients, known: BagRoute | None) -> None:
        self._width, self._scale = gradients.width, gradients.scale
        parts = [part for part in gradients.rows if isinstance(part, BagRows)]
        self._part = part = _as_one(parts, self._width, gradients.ids)
        self._laid_out = known is not None
        if known is None:
            assert part.cell_of is not None
            bag_of, bags = part.cell_of, len(part.rows) // part.unit
            if part.winners is not None and len(part.winners):  # a maximum's ids share no row
                own_bags = torch.arange(bags, bags := bags + len(bag_of), device=bag_of.device)
                shares = part.winners[:: part.unit][bag_of] == EVERY_ID_WINS
                bag_of = torch.where(shares, bag_of, own_bags)
            known = BagRoute(owners, gradients.ids, bag_of, bags)
        self._bags, self.route, self.routes = known, known.bags, list(known.routes)

    def prepare(self, vote: Vote) -> None:
        route, factors = self._bags, self._part.factors
        if not self._laid_out:
            route.lay_out()
        self._rows, self._weighted = self._row_of_each_bag(), vote.greatest(factors is not None)
        if factors is None:  # which are sent only if another rank has some
            factors = self._rows.new_ones(1).expand(route.bags.ids.shape)
        self._transfer = BagTransfer(vote, route, RowFormat(torch.float32, (self._width,)), factors)
        self.inboxes = [self._transfer.bags, self._transfer.ids]

    def payloads(self) -> list[Payload]:
        self._transfer.weighted = bool(self._weighted.value[0])
        return [*self._transfer.requests(), self._transfer.bags.row_payload(self._rows)]

    def arrived(self, scale: float) -> Grouped:
        (bags, ids), owners = self.inboxes, self._bags.owners.of_ids
        self._transfer.count()
        bag_of = torch.repeat_interleave(bags.ids, output_size=len(ids.rows)).int()
        rows = BagRows(bags.rows, self._width, bag_of, self._transfer.arrived_weights, None)
        stacked = ids.ids.copy_(ids.rows).add_(owners.own[0])
        return Grouped(owners, Gradients(stacked, [rows], self._width, scale))

    def _row_of_each_bag(self) -> torch.Tensor:
        (flat, unit, cell_of, _, winners), firsts = self._part, self._bags.firsts
        if not (len(firsts) and self._width):
            return flat.new_empty((len(firsts), self._width))
        assert cell_of is not None
        cells = cell_of.index_select(0, firsts)
        if unit == self._width:
            rows = Rows.of(self.route.owners.runtime, flat.view(-1, unit)).take(cells)
        else:
            rows = flat.unfold(0, self._width, unit)[cells]
        if winners is not None:
            winners = winners.unfold(0, self._width, unit)[cells]
            rows.masked_fill_((winners != firsts[:, None]) & (winners != EVERY_ID_WINS), 0)
        return rows if self._scale == 1 else rows.mul_(self._scale)


def _as_one(parts: Sequence[BagRows], width: int, ids: torch.Tensor) -> BagRows:
    """The gradients of several lookups as that of one, with flat rows and with `cell_of`."""
    unit, device = math.gcd(width, *(part.unit for part in parts)) or 1, ids.device
    if len(parts) == 1 and parts[0].cell_of is not None:
        return parts[0]._replace(rows=parts[0].rows.view(-1))
    rows = [torch.empty(0, dtype=torch.float32, device=device)]
    cells, factors, winners = [ids.new_empty(0)], rows.copy(), [ids.new_empty(0, dtype=torch.int32)]
    weighted = any(part.factors is not None for part in parts)
    has_winners = any(part.winners is not None for part in parts)
    first_id = first_cell = 0
    for part in parts:
        flat, cell_of = part.rows.view(-1), part.cell_of
        if cell_of is None:
            cell_of = torch.arange(len(flat) // part.unit, device=device)
        rows.append(flat)
        cells.append(cell_of.long() * (part.unit // unit) + first_cell)
        if weighted:
            factors.append(flat.new_ones(len(cell_of)) if part.factors is None else part.factors)
        if part.winners is not None:
            winners.append(torch.where(part.winners < 0, part.winners, part.winners + first_id))
        elif has_winners:
            winners.append(winners[0].new_full(flat.shape, EVERY_ID_WINS))
        first_id, first_cell = first_id + len(cell_of), first_cell + len(flat) // unit
    return BagRows(
        *(torch.cat(rows), unit, torch.cat(cells)),
        torch.cat(factors) if weighted else None,
        torch.cat(winners) if has_winners else None,
    )
