"""On the first node: answers the script's calls of `srun` and `ssh` by starting tasks on the job's nodes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import queue
import signal
import socket
import struct
import sys
import threading

from farcast.runner.launchers import planning
from farcast.runner.launchers.batch_script import file_name
from farcast.runner.launchers.streams import Receiver, Sender
from farcast.runner.shared.files import remove_file
from farcast.runner.shared.srun import Refused, host_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO

    from farcast.runner.gang.barriers import Gang
    from farcast.runner.launchers.planning import Plan, Task
    from farcast.runner.launchers.streams import Message

_STREAMS = struct.Struct("3i")
_KILL_AFTER = 5
"""Seconds that the tasks of a call that is being stopped have, before they are killed."""


class Calls:
    def __init__(self, gang: Gang, folder: str, env: dict[str, str], names: list[list[str]]) -> None:
        self._gang = gang
        self._env = env
        self._names = names
        self._steps = itertools.count()
        self._inboxes: dict[str, queue.SimpleQueue[Message]] = {}
        self._listener = _listen(folder)
        threading.Thread(target=self._accept, daemon=True).start()

    def receive(self, message: Message) -> None:
        if inbox := self._inboxes.get(message["task"].partition("-")[0]):
            inbox.put(message)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for inbox in list(self._inboxes.values()):
            inbox.put({"over": True})

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        with link, contextlib.suppress(OSError, ValueError, IndexError):
            streams = list(_STREAMS.unpack(link.recvmsg(1, socket.CMSG_LEN(_STREAMS.size))[1][0][2]))
            reader = link.makefile("rb")
            try:
                for descriptor in streams:
                    os.set_inheritable(descriptor, False)
                answer = self._answer(json.loads(reader.readline()), streams, reader)
            except Refused as refusal:
                os.write(streams[2], os.fsencode(f"farcast: {refusal}.\n"))
                answer = "1"
            finally:
                for descriptor in streams:
                    os.close(descriptor)
            link.sendall(f"{answer}\n".encode())

    def _answer(self, call: Message, streams: list[int], reader: BinaryIO) -> str:
        words = call["words"]
        if call["name"] == "scontrol":
            if words[:1] != ["show"] or words[1:2] not in (["hostname"], ["hostnames"]):
                raise Refused(f"`scontrol {' '.join(words[:2])}` works only on Slurm itself")
            names = host_names(" ".join(words[2:]) or call["env"].get("SLURM_JOB_NODELIST", ""))
            os.write(streams[1], os.fsencode("".join(f"{name}\n" for name in names)))
            return "0"
        if call["name"] == "ssh":
            plan = planning.of_ssh(words, self._names, call["env"].get("FARCAST_SSH_FOLDER"))
        else:
            plan = planning.of_srun(words, call["env"], self._env, call["folder"], self._names, next(self._steps))
        return "real" if plan is None else str(self._run(plan, call, streams, reader))

    def _run(self, plan: Plan, call: Message, streams: list[int], reader: BinaryIO) -> int:
        """Returns the highest exit status of the tasks, once all that they have printed is written."""
        own = os.urandom(4).hex()
        tasks = {f"{own}-{number}": task for number, task in enumerate(plan.tasks)}
        sends = {name: functools.partial(self._send, task.node, name) for name, task in tasks.items()}
        descriptors = _open_outputs(plan, tasks, call, streams)
        sinks, locks = {}, {1: threading.Lock(), 2: threading.Lock()}
        for number, name in enumerate(tasks):
            label = b"%d: " % number if plan.is_labelled else b"" if plan.tasks[1:] else None
            for stream in (1, 2):
                sinks[name, stream] = Receiver(descriptors[name, stream], stream, sends[name], label, locks[stream])
        inbox = self._inboxes[own] = queue.SimpleQueue()
        for name, task in tasks.items():
            sends[name]({"text": task.text, "env": task.env, "gpus": task.gpus, "is_step": plan.is_step})
        stdin = os.dup(streams[0]) if plan.reads_input else os.open(os.devnull, os.O_RDONLY)
        source = Sender(stdin, 0, list(sends.values()))
        threading.Thread(target=_read_signals, args=(reader, inbox), daemon=True).start()
        statuses: dict[str, int] = {}
        unended = set(sinks)
        while len(statuses) < len(tasks) or unended:
            message = inbox.get()
            if "over" in message:
                break
            if "data" in message:
                sinks[message["task"], message["stream"]].take(message["data"])
                if not message["data"]:
                    unended.discard((message["task"], message["stream"]))
            elif "taken" in message:
                source.taken()
            elif "status" in message:
                statuses[message["task"]] = message["status"]
                if message["status"] and plan.stops_at_failure:
                    inbox.put({"signal": signal.SIGTERM})
            else:
                for send in sends.values():
                    send({"signal": message["signal"]})
                if message["signal"] == signal.SIGTERM and not message.get("is_relayed"):
                    threading.Timer(_KILL_AFTER, inbox.put, [{"signal": signal.SIGKILL}]).start()
        source.stop()
        del self._inboxes[own]
        for send in sends.values():
            send({"forget": True})
        for sink in sinks.values():
            sink.take("")
            sink.thread.join()
        return max(statuses.values(), default=255)

    def _send(self, node: int, task: str, message: Message) -> None:
        self._gang.send_about_task(node, {**message, "task": task, "to": "task"})


def _read_signals(reader: BinaryIO, inbox: queue.SimpleQueue[Message]) -> None:
    """The tasks of a caller that has been killed are stopped."""
    with reader, contextlib.suppress(OSError, ValueError):
        for line in reader:
            inbox.put({"signal": int(line), "is_relayed": True})
    inbox.put({"signal": signal.SIGTERM})


def _open_outputs(plan: Plan, tasks: dict[str, Task], call: Message, streams: list[int]) -> dict[tuple[str, int], int]:
    """Opens all or none. Whoever reads the caller's output would wait for ever for a copy of it that stayed open."""
    descriptors = {}
    with contextlib.ExitStack() as on_failure:
        for (name, task), stream in itertools.product(tasks.items(), (1, 2)):
            pattern = plan.files.get(stream)
            descriptors[name, stream] = _open(pattern, call, task) if pattern else os.dup(streams[stream])
            on_failure.callback(os.close, descriptors[name, stream])
        on_failure.pop_all()
    return descriptors


def _open(pattern: str, call: Message, task: Task) -> int:
    env = {name: value for name, value in {**call["env"], **task.env}.items() if value is not None}
    path = os.path.join(call["folder"], os.devnull if pattern == "none" else file_name(pattern, env))
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC, 0o666)
    except OSError as error:
        raise Refused(f"`srun` cannot write {path}: {error.strerror}") from None


def _listen(folder: str) -> socket.socket:
    """The folders above are private, so only the job's own processes and its container reach the socket."""
    path, listener = os.path.join(folder, "calls"), socket.socket(socket.AF_UNIX)
    remove_file(path)
    opened = os.open(folder, os.O_RDONLY)
    try:
        listener.bind(f"/proc/self/fd/{opened}/calls" if sys.platform == "linux" else path)
    finally:
        os.close(opened)
    os.chmod(path, 0o666)
    listener.listen(1024)
    return listener
