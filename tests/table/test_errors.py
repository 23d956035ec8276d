import math

import pytest
import torch

import wholestore as ws
from support.ranks import on_gpu
from support.values import assert_same, everything, random_rows


def raised_for_bad_id(comm, call):
    """A GPU may report a bad id as late as the next barrier."""
    errors = []
    for step in (call, comm.barrier):
        try:
            step()
        except IndexError as error:
            errors.append(error)
    assert len(errors) <= 1
    return errors[0] if errors else None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("operation", ["gather", "scatter", "scatter_add"])
def test_a_bad_id_is_named_and_the_job_goes_on(comm, place, operation):
    full = random_rows(10, 4)
    table = ws.from_tensor(comm, full, **place.options)
    options = {"collective": True} if operation == "scatter_add" and on_gpu(comm) else {}
    one_sided = place.mapped and not options
    for bad in (10, -1, 2**40):
        ids = [bad] if comm.rank == 1 else []
        arguments = (ids,) if operation == "gather" else (torch.ones(len(ids), 4), ids)
        error = raised_for_bad_id(
            comm, lambda a=arguments: getattr(table, operation)(*a, **options)
        )
        if one_sided and comm.rank == 0:
            assert error is None
        else:
            assert isinstance(error, ws.WholeStoreError)
            assert f"id {bad} is out of range for 10 rows" in str(error)
            assert one_sided or f"{operation} failed on rank 1" in str(error)
        assert_same(everything(table), full)


def test_ids_are_checked_where_rows_have_no_bytes(comm, place):
    for sizes in ([3, 0], [0, 3]):
        table = ws.create_tensor(comm, *place, torch.float32, sizes)
        assert "id 3 " in str(raised_for_bad_id(comm, lambda t=table: t[[3]]))


@pytest.mark.backends("cpu")
def test_a_refused_scatter_writes_nothing(comm, place):
    table = ws.create_tensor(comm, *place, torch.float32, [10])
    with pytest.raises(IndexError):
        table[[0, 1, 10]] = 1
    comm.barrier()
    assert not everything(table).any()


@pytest.mark.backends("emulated", "cuda")
def test_a_gpu_gives_a_zero_row_and_finalize_raises(comm):
    table = ws.from_tensor(comm, torch.ones(4, 2))
    assert table[[3, 4]].tolist() == [[1, 1], [0, 0]]
    with pytest.raises(IndexError, match="id 4 "):
        ws.finalize()
    ws.finalize()
    with pytest.raises(ws.ClosedError):
        table[[0]]


def test_bad_arguments_name_their_cause(comm, place):
    table = ws.from_tensor(comm, random_rows(10, 4), **place.options)
    float8 = ws.create_tensor(comm, *place, torch.float8_e5m2, [4])

    def empty(*shape, **options):
        return torch.empty(shape, device=comm.device, **options)

    for error, text, call in [
        (TypeError, "mask", lambda: table[torch.ones(10, dtype=torch.bool)]),
        (TypeError, "mask", lambda: table[[True, False]]),
        (TypeError, "int32 or int64, not torch.float32", lambda: table[torch.ones(1)]),
        (TypeError, "int32 or int64", lambda: table[[1.5]]),
        (TypeError, "list of numbers", lambda: table["3"]),
        (TypeError, "list of numbers", lambda: table[None]),
        (TypeError, "rows alone", lambda: table[1, 2]),
        (TypeError, "not iterable", lambda: list(table)),
        (TypeError, "dense", lambda: table[torch.ones(1, dtype=torch.int64).to_sparse()]),
        (ValueError, "equal lengths", lambda: table[[[1], [2, 3]]]),
        (IndexError, str(2**70), lambda: table[[2**70]]),
        (ValueError, "at most 2147483646 ids", lambda: table[torch.tensor([0]).expand(2**31)]),
        (TypeError, "torch dtype", lambda: table.gather([0], dtype="float16")),
        (TypeError, "no cast", lambda: table.gather([0], dtype=torch.bits8)),
        (ValueError, r"shape \(1, 4\)", lambda: table.gather([0], out=empty(2, 4))),
        (ValueError, "contiguous", lambda: table.gather([0, 1], out=empty(4, 2).T)),
        (ValueError, "gradient", lambda: table.gather([0], out=empty(1, 4, requires_grad=True))),
        (TypeError, "asks for", lambda: table.gather([0], out=empty(1, 4), dtype=torch.half)),
        (ValueError, r"shape \(2, 4\)", lambda: table.scatter(empty(4), [0, 1])),
        (TypeError, "imaginary", lambda: table.scatter(empty(4, dtype=torch.cfloat), 0)),
        (TypeError, "no addition", lambda: float8.scatter_add([1.0], [0], collective=True)),
    ]:
        with pytest.raises(error, match=text) as raised:
            call()
        assert isinstance(raised.value, ws.WholeStoreError)
    assert_same(everything(table), random_rows(10, 4))


def test_bad_tables_are_refused(comm):
    good = {
        "memory_type": "auto",
        "memory_location": "cpu",
        "dtype": torch.float32,
        "sizes": [4, 2],
    }
    for error, text, change in [
        (ValueError, "memory_type must be one of", {"memory_type": "shared"}),
        (ValueError, "memory_location must be one of", {"memory_location": "gpu"}),
        (TypeError, "torch dtype", {"dtype": [4, 2], "sizes": torch.float32}),
        (TypeError, "needs a scale", {"dtype": torch.qint8}),
        (TypeError, "sizes must be a list", {"sizes": 4}),
        (TypeError, "integer", {"sizes": [4.0]}),
        (ValueError, "at least one dimension", {"sizes": []}),
        (ValueError, "at least 0", {"sizes": [-1, 2]}),
        (ValueError, f"rows must be at most {2**48}", {"sizes": [2**48 + 1]}),
        (ValueError, f"row must be at most {2**30}", {"sizes": [1, 2**28 + 1]}),
        (ValueError, "add up to 4", {"partition": [5] * comm.size}),
    ]:
        with pytest.raises(error, match=f"create_tensor.*{text}"):
            ws.create_tensor(comm, **{**good, **change})
    if not on_gpu(comm):
        with pytest.raises(ValueError, match="needs a GPU on every rank"):
            ws.create_tensor(comm, **{**good, "memory_location": "cuda"})
    with pytest.raises(TypeError, match="communicator"):
        ws.create_tensor(None, **good)


@pytest.mark.ranks(2)
def test_different_calls_raise_on_every_rank(comm):
    tables = [ws.from_tensor(comm, torch.arange(10), memory_type="distributed") for _ in range(2)]
    with pytest.raises(ws.MismatchError, match=r"rank 0 called gather.*rank 1 called barrier"):
        tables[0][[1]] if comm.rank == 0 else comm.barrier()
    with pytest.raises(ws.MismatchError, match=r"table 0.*table 1"):
        tables[comm.rank][[1]]
    with pytest.raises(ws.MismatchError, match=r"\[4\].*\[5\]"):
        ws.create_tensor(comm, "auto", "cpu", torch.float32, [4 + comm.rank])
    with pytest.raises(ws.MismatchError, match=r"\(1,\).*\(2,\)"):
        ws.from_local(comm, torch.ones(3, 1 + comm.rank))
    if comm.rank == 1:
        tables[1].close()
    with pytest.raises(ws.ClosedError, match="rank 1"):
        tables[1][[1]]
    assert tables[0][[9, 0]].tolist() == [9, 0]


def test_a_table_beyond_the_memory_raises_on_every_rank(comm, place):
    with pytest.raises(ws.OutOfMemoryError, match=r"asked.* \d{14} bytes.* has \d+ bytes.* free"):
        ws.create_tensor(comm, *place, torch.float32, [2**33, 1024])
    assert ws.from_tensor(comm, torch.arange(4), **place.options)[[3]].item() == 3


@pytest.mark.ranks(2)
def test_a_failed_allocation_in_an_exchange_raises_on_every_rank(comm):
    table = ws.from_tensor(comm, torch.arange(100_000), memory_type="distributed")
    runtime = comm._job.runtime
    empty = runtime.empty

    def refuse_large(shape, dtype):
        if math.prod(shape) * dtype.itemsize > 100_000:
            raise MemoryError("no room for the requests")
        return empty(shape, dtype)

    # Rank 1 learns how much it has to serve only from the counts.
    runtime.empty = refuse_large if comm.rank == 1 else empty
    try:
        with pytest.raises(ws.OutOfMemoryError, match="gather failed on rank 1: no room"):
            table[50_000:] if comm.rank == 0 else table[[]]
    finally:
        del runtime.empty
    assert table[[99_999, 0]].tolist() == [99_999, 0]
