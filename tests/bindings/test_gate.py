"""The gate between lookups and a load."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import wholestore as ws
from wholestore.bindings.gate import Gate


def passes(gate):
    with gate:
        return True


def is_blocked(future):
    return not wait([future], 0.05).done


def test_a_closed_gate_stops_only_other_threads_that_read_its_tables():
    first, second = Gate(), Gate()
    with ThreadPoolExecutor(2) as pool:
        with first.closed("load", 5):
            assert passes(first)
            assert pool.submit(passes, second).result(5)
            waiting = pool.submit(passes, Gate(second, first))
            assert is_blocked(waiting)
        assert waiting.result(5)


def test_closing_waits_for_a_reader_which_may_enter_again():
    first, second, inside = Gate(), Gate(), threading.Event()

    def close():
        with Gate(first, second).closed("load", 5):
            inside.set()

    with ThreadPoolExecutor(1) as pool:
        with first:
            closing = pool.submit(close)
            assert is_blocked(closing)
            assert passes(second)
            assert not inside.is_set()
        closing.result(5)


def test_closing_gives_up_on_a_reader_that_stays():
    gate = Gate()
    with ThreadPoolExecutor(1) as pool:
        with gate:
            with pytest.raises(ws.WholeStoreError, match="middle of a lookup"):
                gate.closed("load", 5).__enter__()
            with pytest.raises(TimeoutError, match="another thread has been reading"):
                pool.submit(gate.closed("load", 0.01).__enter__).result(5)
        assert pool.submit(passes, gate).result(5)
