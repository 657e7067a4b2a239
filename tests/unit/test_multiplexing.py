"""Many streams over the pipes of one real process."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest

from driver import eventually, processes
from farcast.runner.shared import multiplexing


@pytest.fixture
def far_side():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-IS", multiplexing.__file__]
    with contextlib.suppress(BrokenPipeError), subprocess.Popen(command, **pipes) as process:
        assert process.stdout.readline() + process.stdout.readline() == b"\n" + multiplexing.READY
        multiplexer = multiplexing.Multiplexer(process.stdout, process.stdin)
        (serving := threading.Thread(target=multiplexer.serve)).start()
        yield process, multiplexer
        process.kill()
        serving.join()


def test_a_stream_that_nobody_reads_holds_up_no_other(far_side):
    _, multiplexer = far_side
    data = os.urandom(20 * 2**20)
    with multiplexer.open("yes"), multiplexer.open(f"head -c {len(data)}") as echo, echo.makefile("rb") as reader:
        threading.Thread(target=echo.sendall, args=(data,)).start()
        assert reader.read() == data


def test_closing_a_stream_ends_its_command(far_side, word):
    _, multiplexer = far_side
    with multiplexer.open(f"yes {word}") as stream:
        assert stream.recv(len(word)) == word.encode()
    eventually(lambda: not processes(word))


def test_every_stream_ends_with_the_connection(far_side):
    process, multiplexer = far_side
    with multiplexer.open("cat") as earlier:
        process.kill()
        assert earlier.recv(1) == b""
    with multiplexer.open("cat") as later:
        assert (later.recv(1), multiplexer.is_open) == (b"", False)
