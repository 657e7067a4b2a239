"""`farcast.Executor` against the standard library's contract, and against lost nodes."""

import concurrent.futures
import functools
import itertools
import os
import subprocess
import threading
import time

import pytest

from driver import eventually
from farcast import CallError, Executor, FileError, InputError


@pytest.fixture
def executor(farcast, monkeypatch):
    monkeypatch.chdir(farcast.project)
    monkeypatch.setattr(os, "environ", farcast.env)
    return functools.partial(Executor, home=farcast.home)


def shell(script):
    return functools.partial(subprocess.getoutput, script)


def test_futures_run_cancel_time_out_and_shut_down_as_the_standard_librarys(executor, signals):
    pool = executor(2)
    held = [pool.submit(shell(f"{signals.wait(name)}; echo {name}")) for name in "ab"]
    sent = [pool.submit(shell(signals.note(number))) for number in range(3)]
    eventually(lambda: all(future.running() for future in held))
    later = pool.submit(shell(signals.note("later")))
    assert (held[0].cancel(), sent[1].cancel(), sent[1].cancelled(), later.cancel()) == (False, True, True, True)
    assert (sent[1].sweep, later.sweep) == (held[0].sweep, None)
    with pytest.raises(TimeoutError):
        list(pool.map(shell, ["never"], timeout=0.1))
    signals.send("b")
    first = concurrent.futures.as_completed([*held, sent[1]])
    assert [next(first), next(first)] == [sent[1], held[1]]
    concurrent.futures.wait(sent)
    assert (held[1].result(), signals.notes(), held[0].done()) == ("b", ["0", "2"], False)
    blocker = pool.submit(shell(signals.wait("a")))
    eventually(blocker.running)
    dropped = pool.submit(shell(signals.note("dropped")))
    pool.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(print)
    signals.send("a")
    pool.shutdown()
    assert (held[0].result(), dropped.cancelled(), signals.notes()) == ("a", True, ["0", "2"])


def test_what_cannot_travel_or_start_fails_its_own_calls(executor):
    class Picky(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    def raises(kind):
        raise kind()

    with executor(1) as pool:
        futures = [
            pool.submit(print, threading.Lock()),
            pool.submit(threading.Lock),
            pool.submit(raises, lambda: Picky(1, 2)),
            pool.submit(raises, lambda: ValueError(threading.Lock())),
            pool.submit(raises, lambda: SystemExit(4)),
            pool.submit(lambda: None),
        ]
    kinds = [type(future.exception()) for future in futures]
    assert kinds == [TypeError, TypeError, CallError, CallError, SystemExit, type(None)]
    assert "Picky(1), which raises raised, cannot be unpickled here" in str(futures[2].exception())
    with executor(resources={"cpus": 9999}, on="local") as pool:
        assert "can never run on local" in str(pool.submit(print).exception())
    with pytest.raises(InputError, match="functions pickled by Python"):
        executor(python="3.8")
    with pytest.raises(FileError, match="Did you mean `timeout`"):
        executor(timeuot=1)


def test_a_large_argument_travels_once(executor, own_pool):
    data, host = os.urandom(2**24), own_pool[0]
    with executor(on=f"ssh://{host.name}") as pool:
        assert pool.submit(abs, -1).result() == 1
        before = host.received_over_ssh()
        assert list(pool.map(lambda block, n: block[n], itertools.repeat(data), range(50))) == list(data[:50])
        assert pool.submit(len, data).result() == len(data)
    assert len(data) < host.received_over_ssh() - before < 1.3 * len(data)


def test_a_lost_node_costs_only_the_call_that_it_was_making(executor, own_pool, signals):
    host = own_pool[0]
    with executor(1, on=f"ssh://{host.name}") as pool:
        futures = [pool.submit(shell(script)) for script in ("echo 0", f"{signals.note('up')}; sleep 600", "echo 2")]
        assert futures[0].result() == "0"
        eventually(signals.notes)
        host.power_off()
        host.boot()
        assert (type(futures[1].exception()), futures[2].result()) == (CallError, "2")


class SlowToPickle:
    def __reduce__(self):
        time.sleep(0.1)
        return int, ()


def test_calls_that_are_slow_to_pickle_still_run_as_one_sweep(executor):
    with executor(1) as pool:
        futures = [pool.submit(abs, SlowToPickle()) for _ in range(3)]
    assert ([future.result() for future in futures], len({future.sweep for future in futures})) == ([0, 0, 0], 1)
