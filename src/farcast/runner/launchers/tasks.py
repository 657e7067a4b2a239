"""Runs on this node the tasks that the first node's script has asked for. They are processes of the job."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import re
import signal

from farcast.runner.launchers.streams import Receiver, Sender
from farcast.runner.resources.processes import send_signal
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Dict, List

    from farcast.runner.gang.barriers import Gang
    from farcast.runner.launchers.streams import Message
    from farcast.runner.resources.processes import Family

    Start = Callable[[str, str, Dict[str, str], List[int]], int]
    """Starts shell text under a name, with these variables and standard streams, and returns the process's id."""


class _Running:
    def __init__(self, pid: int, is_step: bool, source: Receiver, sinks: dict[int, Sender]) -> None:
        self.pid = pid
        self.is_step = is_step
        self.source = source
        self.sinks = sinks
        self.has_ended = False


class Tasks:
    def __init__(self, gang: Gang, family: Family, start: Start, env: dict[str, str], paths: dict[str, str]) -> None:
        """`paths` maps the first node's folders to this node's, since nodes need not share any."""
        self._gang = gang
        self._family = family
        self._start = start
        self._env = env
        self._paths = paths
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._running: dict[str, _Running] = {}

    def receive(self, message: Message) -> None:
        self._inbox.put(message)

    def poll(self) -> None:
        """Is called by the supervisor's own thread, which alone can wait for its children."""
        while not self._inbox.empty():
            message = self._inbox.get()
            if "text" in message and not self._gang.verdict():
                self._begin(message)
            elif "text" not in message and (task := self._running.get(message["task"])):
                self._handle(task, message)
        for name, task in self._running.items():
            if not task.has_ended and (status := self._family.status(task.pid)) is not None:
                task.has_ended = True
                if task.is_step:
                    with contextlib.suppress(OSError):
                        os.killpg(task.pid, signal.SIGKILL)
                self._send(name, {"status": status if status >= 0 else 128 - status})

    def close(self) -> None:
        for task in self._running.values():
            task.source.take("")
            for sink in task.sinks.values():
                sink.stop()
        self._running.clear()

    def _handle(self, task: _Running, message: Message) -> None:
        if "data" in message:
            task.source.take(message["data"])
        elif "taken" in message:
            task.sinks[message["taken"]].taken()
        elif "signal" in message and not task.has_ended:
            send_signal(task.pid, message["signal"], to_descendants=True)
        elif "forget" in message:
            task.source.take("")
            del self._running[message["task"]]

    def _begin(self, message: Message) -> None:
        name = message["task"]
        send = functools.partial(self._send, name)
        (stdin, source), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        sinks = {1: Sender(out, 1, [send]), 2: Sender(err, 2, [send])}
        try:
            pid = self._start(name, self._here(message["text"]), self._variables(message), [stdin, stdout, stderr])
        except (NodeError, OSError) as error:
            os.write(stderr, os.fsencode(f"cannot start it on node {self._gang.rank}: {error}\n"))
            pid = 0
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        self._running[name] = task = _Running(pid, message["is_step"], Receiver(source, 0, send), sinks)
        if not pid:
            task.has_ended = True
            send({"status": 127})

    def _variables(self, message: Message) -> dict[str, str]:
        changed = {name: value and self._here(value) for name, value in message["env"].items()}
        env = {name: value for name, value in {**self._env, **changed}.items() if value is not None}
        if message["gpus"] and env.get("CUDA_VISIBLE_DEVICES"):
            env["CUDA_VISIBLE_DEVICES"] = ",".join(env["CUDA_VISIBLE_DEVICES"].split(",")[slice(*message["gpus"])])
        return env

    def _here(self, text: str) -> str:
        pattern = "|".join(map(re.escape, sorted(self._paths, key=len, reverse=True)))
        return re.sub(pattern, lambda found: self._paths[found[0]], text)

    def _send(self, task: str, message: Message) -> None:
        self._gang.send_about_task(0, {**message, "task": task, "to": "call"})
