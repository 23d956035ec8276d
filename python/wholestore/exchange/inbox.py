"""Where the ids that other ranks send land, with a row for each."""

from collections.abc import Sequence

import torch

from wholestore.comm.transport import Payload
from wholestore.comm.vote import Vote
from wholestore.exchange.route import Route
from wholestore.memory.row_format import RowFormat

_ID_BYTES = 8
_SPARE_BYTES = 2**20


class Inbox:
    """Made inside a vote, at a size guessed from earlier calls, which it announces with the counts.

    So all ranks know when one might have to allocate, and vote once more only then. `formats` are
    those of the rows as they travel, and of any other array that needs a row for each id.
    """

    ids: torch.Tensor  # as rows of this rank's shard
    arrays: list[torch.Tensor]

    def __init__(self, vote: Vote, route: Route, *formats: RowFormat) -> None:
        self.route, self.formats = route, formats
        self._id_shape = route.shard_rows.shape[1:]  # a key may have its table's number beside it
        self.allocate(route.owners.inbox_rows)
        self._received = vote.send_counts(route.sent)
        self._extremes = vote.greatest(max(route.sent), -route.owners.inbox_rows)

    @property
    def received(self) -> list[int]:
        """From each rank."""
        return self._received.value

    @property
    def rows(self) -> torch.Tensor:
        return self.arrays[0]

    def allocate(self, count: int) -> None:
        empty = self.route.owners.runtime.empty
        self.arrays = []  # first, so that the old ones make room
        self.ids, self._capacity = empty((count, *self._id_shape), torch.int64), count
        self.arrays = [empty((count, *row.shape), row.dtype) for row in self.formats]

    def id_payload(self, numbers: torch.Tensor | None = None) -> Payload:
        """Sends the distinct ids, or other int64 in their place."""
        sent = self.route.shard_rows if numbers is None else numbers
        size = _ID_BYTES * self._id_shape.numel()
        return Payload(sent, self.route.sent, self.ids, self.received, size)

    def row_payload(self, rows: torch.Tensor) -> Payload:
        """Sends the row of each distinct id to its owner's inbox."""
        return Payload(rows, self.route.sent, self.rows, self.received, self.formats[0].size)

    def reply_payload(self, rows: torch.Tensor) -> Payload:
        """Sends the inbox's rows back, into the row of each distinct id."""
        return Payload(self.rows, self.received, rows, self.route.sent, self.formats[0].size)

    def might_overflow(self) -> bool:
        """On any rank."""
        return self._most_received() > -self._extremes.value[1]

    def grow(self) -> None:
        if (count := sum(self.received)) > self._capacity:
            self.allocate(count)

    def trim(self) -> None:
        """To what will arrive. It also chooses the size of the next call's inbox."""
        owners, count = self.route.owners, sum(self.received)
        self.ids, self.arrays = self.ids[:count], [array[:count] for array in self.arrays]
        spare = _SPARE_BYTES // (self.formats[0].size + _ID_BYTES)
        # The bound is what spares a vote, but it may be far beyond what any one rank gets.
        wanted = min(self._most_received(), 4 * count + spare)
        # Remembering one very large call would tie up its memory in all later ones.
        if not wanted <= owners.inbox_rows <= 4 * wanted + spare:
            owners.inbox_rows = wanted + wanted // 4

    def _most_received(self) -> int:
        senders = self.route.owners.most_senders + (not self.route.keeps_own)
        return senders * self._extremes.value[0]


def open_inboxes(operation: str, inboxes: Sequence[Inbox]) -> None:
    """After the vote. Makes room for what will arrive."""
    if any(inbox.might_overflow() for inbox in inboxes):
        with inboxes[0].route.owners.job.vote(operation):
            for inbox in inboxes:
                inbox.grow()
    for inbox in inboxes:
        inbox.trim()
