"""One call's gradient, read table by table."""

import pytest
import torch

import wholestore as ws
from wholestore.table.call_gradient import EVERY_ID_WINS, CallGradient, Trace
from wholestore.table.front.whole_tensor import table_of


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_table_gets_its_columns_of_a_packed_gradient(comm):
    fronts = [ws.from_tensor(comm, torch.zeros(9, width)) for width in (2, 4)]
    tables = tuple(table_of(front, "table") for front in fronts)

    def int32(*values):
        return torch.tensor(values, dtype=torch.int32)

    everyone = [EVERY_ID_WINS] * 2
    trace = Trace(
        tables,
        (True, True),
        torch.tensor([1, 2, 8, 3, 4]),
        unit=2,
        table_of=int32(0, 0, ~0, 1, 1),
        cell_of=int32(0, 0, 3, 4, 4),
        winners=int32(*everyone, -1, -1, -1, -1, *everyone, 3, 4, 4, 3),
        sizes=int32(2, 0, 0, 0, 1, 1),
        divides=True,
    )
    rows = torch.arange(12.0).view(2, 6)
    rows[0, 2] = torch.inf  # of an empty bag
    gradient = CallGradient.of(trace, rows).times(2.0)
    assert [x.tolist() for x in gradient.part(0).by_id()] == [[1, 2], [[0, 1], [0, 1]]]
    ids, by_id = gradient.only([False, True]).part(1).by_id()
    assert (ids.tolist(), by_id.tolist()) == ([3, 4], [[16, 0, 0, 22], [0, 18, 20, 0]])
    assert gradient.overflow() == 0
    assert gradient.only([True, False]).tables == [tables[0]]
    assert gradient.only([False, False]) is None
