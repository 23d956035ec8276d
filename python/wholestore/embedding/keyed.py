"""What differs in a lookup by key. Gradients keep their keys, so rows may move before the step."""

import functools
from typing import NamedTuple, Self

import torch

from wholestore._torch import backward_pass
from wholestore.checks import whole_number
from wholestore.errors import InvalidValueError
from wholestore.memory.row_format import check_cast, check_dtype
from wholestore.store.call_gradient import CallGradient, Trace
from wholestore.store.gather import read_together
from wholestore.store.keyed.admission import read_for_training
from wholestore.store.keyed.holds import Hold
from wholestore.store.keyed.membership import contains
from wholestore.store.source import Plan
from wholestore.store.table import Table
from wholestore.tensor.arguments import ArrayLike, refuse_tracers, signed_keys
from wholestore.tensor.keyed import keys_of


def ids_for(table: Table, ids: ArrayLike) -> ArrayLike:
    return signed_keys(ids) if table.keyed else ids


def gradient_with(trace: Trace, rows: torch.Tensor, hold: Hold | None) -> CallGradient:
    """Keys that read as zeros take none."""
    call = CallGradient.of(trace, rows, hold)
    lacking = hold.before_gradient() if hold and hold.before_gradient else None
    return call if lacking is None else call.without_ids(lacking)


def padding_for(table: Table, padding_idx: int | None) -> int | None:
    """A keyed table from now on leaves it out of training."""
    if padding_idx is None or not table.keyed:
        return padding_row(padding_idx, table.count)
    key: int = signed_keys(whole_number("padding_idx", padding_idx, -(2**63), 2**64 - 1))
    if (known := keys_of(table).padding) not in (None, key):
        raise InvalidValueError(f"a keyed table has one padding_idx, and this one's is {known}")
    keys_of(table).padding = key
    return key


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """A negative index counts from the end, as in torch.nn.Embedding."""
    if padding_idx is None:
        return None
    return whole_number("padding_idx", padding_idx, -rows, rows - 1) % rows


class Training(NamedTuple):
    """How a keyed lookup that takes a gradient goes."""

    table: Table
    inserts: bool
    involves_owners: bool  # who may insert keys, or must keep some from eviction
    until_step: bool
    repeated: bool  # by `backward`, for activation checkpointing
    refusals: int  # before it

    @classmethod
    def of(cls, table: Table, has_owners: bool, training_mode: bool, padding: int | None) -> Self:
        changes, repeated = not table.frozen, backward_pass() >= 0
        if changes and padding is None and not table.closed and keys_of(table).padding is not None:
            raise InvalidValueError(
                "a keyed table leaves its padding key out of all training; give every module that "
                f"trains it padding_idx={keys_of(table).padding}"
            )
        inserts = changes and training_mode and not repeated
        evicts = changes and not table.closed and keys_of(table).rules.capacity is not None
        if repeated and changes:
            keys_of(table).repeated_by = backward_pass()
        repeated &= changes and training_mode
        refusals = 0 if table.closed else _refusals(table)
        return cls(table, inserts, inserts or evicts, has_owners, repeated, refusals)

    def note_zeros(self, keys: torch.Tensor, hold: Hold) -> None:
        """After the lookup. Keys that read as zeros take no gradient, even if they get a row."""
        table = self.table
        if table.frozen or self.repeated or (self.inserts and _refusals(table) == self.refusals):
            return
        lacking = ~contains(table, "gather", lambda: keys).view(-1)
        # Until the next step, no other lookup admits a key that an inserting one was refused.
        safe_at = keys_of(table).steps if self.inserts else None
        hold.before_gradient = functools.partial(_lacking, table, keys, lacking, safe_at)

    def read(self, keys: torch.Tensor, out: torch.Tensor, plan: Plan | None) -> Hold:
        table, hold = self.table, Hold()
        if self.involves_owners:
            assert plan is not None
            read_for_training(table, keys, out, plan, hold, self.inserts, self.until_step)
        else:
            table.source.read(keys, out, 0, plan)
        if self.repeated:
            hold.before_gradient = functools.partial(_require_rows, table, keys)
        return hold

    def gather(self, keys: torch.Tensor, dtype: torch.dtype | None) -> tuple[torch.Tensor, Hold]:
        table, results = self.table, []

        def read(_: int, plan: Plan | None) -> None:
            refuse_tracers()
            wanted = table.row.dtype if dtype is None else check_dtype(dtype)
            check_cast(table.row.dtype, wanted)
            rows = table.runtime.empty((*keys.shape, *table.row.shape), wanted)
            results.append((rows, self.read(keys, rows, plan)))

        read_together("gather", [table], read, [table] * self.involves_owners)
        return results.pop()

    def refuse(self, error: Exception) -> None:
        """In place of the vote that the other ranks are in, if there is one."""
        job = self.table.job
        with job.vote_if("gather", self.involves_owners or self.table.exchanges):
            raise error


def _refusals(table: Table) -> int:
    events = keys_of(table).events
    return events["too_rare"] + events["without_room"]


def _lacking(
    table: Table, keys: torch.Tensor, lacking: torch.Tensor, safe_at: int | None
) -> torch.Tensor | None:
    if table.closed or keys_of(table).steps == safe_at:
        return None
    if keys_of(table).repeated_by == backward_pass():
        held = contains(table, "backward", lambda: keys).view(-1)
        with table.job.vote("backward"):
            if (held & lacking).any():
                raise InvalidValueError(
                    "a checkpoint has recomputed a lookup with rows that its keys have got since; "
                    "call backward() before the next lookup, or look up outside the checkpoint"
                )
    return lacking


def _require_rows(table: Table, keys: torch.Tensor) -> None:
    """Collective. Only a reentrant checkpoint takes the gradient of the lookup that it repeats."""
    held = contains(table, "backward", lambda: keys)
    with table.job.vote("backward"):
        if (padding := keys_of(table).padding) is not None:
            held |= keys.long() == padding
        if not held.all():
            raise InvalidValueError(
                "a reentrant checkpoint's first pass takes no gradient, and so inserted no keys; "
                "pass use_reentrant=False to torch.utils.checkpoint"
            )
