"""A rented machine's idle timer. Its text travels in the boot script, so it stands alone, for Python 3.8+.

An idle machine is deleted if a client has taken all that its jobs left, and otherwise stopped. One that cannot be
stopped stays up for outputs, but not for a log. The hosts of a TPU slice end together, so each first asks the others.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from typing import Any

_AFTER_WAKING = 300
"""Seconds that a restarted machine waits for a login, however short its idle timeout."""
_TRAFFIC = 2**15
"""Bytes over SSH between two looks that are more than keep-alives."""
_PEER_PORT = 7717


def main(folder: str) -> None:
    with open(f"{folder}/watchdog.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        used, moved, seen = time.monotonic(), 0, 0
        woken = used if os.path.exists(f"{folder}/node/jobs") else -float("inf")
        idle = threading.Event()
        if _orders(folder).get("peers"):
            threading.Thread(target=_answer_peers, args=(folder, idle), daemon=True).start()
        tried = -float("inf")
        while True:
            orders = _orders(folder)
            time.sleep(min(5, orders["idle"] / 5))
            try:
                jobs = _jobs(folder)
                before, (moved, typed) = moved, _logins()
                if "active" in jobs or len(jobs) > seen or moved - before > _TRAFFIC:
                    used = time.monotonic()
                seen = len(jobs)
                limit = orders["idle"] if os.path.exists(f"{folder}/node/jobs") else orders["first"]
                quiet = min(time.monotonic() - used, time.time() - typed)  # A new machine's clock may yet be set.
                if quiet < limit or time.monotonic() - woken < min(_AFTER_WAKING, orders["first"]):
                    idle.clear()
                    continue
                idle.set()
                if time.monotonic() - tried >= min(60, limit) and decide(orders, jobs):
                    tried = time.monotonic()  # If it is still here a minute later, it tries again.
                    if orders.get("peers"):
                        jobs = of_slice(_ask_peers(orders["peers"]), jobs)
                    if step := decide(orders, jobs):
                        _end(orders, step)
            except Exception as error:  # Whatever went wrong, there is nobody else to end the billing.
                print(time.ctime(), repr(error), file=sys.stderr, flush=True)


def decide(orders: dict[str, Any], jobs: list[str]) -> str | None:
    if "active" in jobs or (jobs and orders["on_idle"] == "keep"):
        return None
    if jobs and (orders["on_idle"] == "stop" or "outputs" in jobs or "log" in jobs) and orders["stop"]:
        return "stop"
    return None if "outputs" in jobs else "delete"


def of_slice(answers: list[list[str] | None], own: list[str]) -> list[str]:
    """The jobs of all hosts. One that does not answer may hold outputs, unless no job has come to any that does."""
    jobs = own + [job for answer in answers for job in answer or ()]
    return [*jobs, "outputs"] if None in answers and jobs else jobs


def _orders(folder: str) -> Any:
    with open(f"{folder}/orders.json") as file:
        return json.load(file)


def _jobs(folder: str) -> list[str]:
    return [_state(os.path.dirname(spec)) for spec in glob.glob(f"{folder}/node/jobs/*/spec.json")]


def _answer_peers(folder: str, idle: threading.Event) -> None:
    with socket.create_server(("", _PEER_PORT)) as server:
        while True:
            with contextlib.suppress(OSError, ValueError), server.accept()[0] as link:
                link.sendall(json.dumps(_jobs(folder) if idle.is_set() else ["active"]).encode())


def _ask_peers(action: dict[str, Any]) -> list[list[str] | None]:
    answers = []
    for host in _ask("GET", action["url"], _headers(action))["networkEndpoints"]:
        try:
            with socket.create_connection((host["ipAddress"], _PEER_PORT), 10) as link, link.makefile() as text:
                answers.append(json.load(text))
        except (OSError, ValueError):
            answers.append(None)
    return answers


def _state(job: str) -> str:
    """Returns `active`, or else what the job has left only on this machine: `outputs`, a `log` or `nothing`."""
    ending = None
    with contextlib.suppress(FileNotFoundError), open(f"{job}/events.jsonl") as events:
        for line in events:
            with contextlib.suppress(ValueError):
                if (event := json.loads(line))["event"] == "ended":
                    ending = event
    if ending is None and _is_held(f"{job}/alive"):
        with open(f"{job}/spec.json") as spec:
            budget_ends = json.load(spec)["env"].get("FARCAST_BUDGET_ENDS")
        if budget_ends and time.time() > float(budget_ends):
            os.close(os.open(f"{job}/cancel", os.O_WRONLY | os.O_CREAT, 0o644))
        return "active"
    if os.path.exists(f"{job}/delivered"):
        return "nothing"
    # A runner that died may have left outputs in its workspace.
    return "outputs" if ending is None or ending["files"] else "log"


def _is_held(path: str) -> bool:
    try:
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _logins() -> tuple[int, float]:
    """The bytes that SSH sessions have moved, and when a terminal last showed something."""
    moved, typed = 0, 0.0
    for process in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError), open(f"{process}/cmdline", errors="replace") as file:
            title = file.read().strip("\0 ")
            if title.startswith("sshd") and "@" in title:
                for terminal in title.rpartition("@")[2].split(","):
                    if terminal.startswith("pts/"):
                        typed = max(typed, os.stat(f"/dev/{terminal}").st_mtime)
                with open(f"{process}/io") as counters:
                    moved += int(counters.readline().split()[1])
    return moved, typed


def _end(orders: dict[str, Any], step: str) -> None:
    """Stops or deletes the machine. If the cloud refuses to delete it, it is stopped."""
    try:
        _do(orders[step])
    except OSError:
        if step == "stop" or not orders["stop"]:
            raise
        _do(orders["stop"])


def _do(action: dict[str, Any]) -> None:
    """Tries each of its commands and then its request. One that has worked usually ends this process."""
    worked = False
    for command in action.get("commands", [action["command"]] if "command" in action else []):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run([os.path.expandvars(word) for word in command], check=True, timeout=120)
            worked = True
    try:
        if "url" in action:
            _request(action)
        elif not worked:
            raise OSError("no command has ended the machine")
    except OSError:
        if not worked:
            raise


def _headers(action: dict[str, Any]) -> dict[str, str]:
    token = os.path.expandvars(action.get("token", ""))
    if source := action.get("token_from"):
        url = source["url"].format(os.environ.get(source["variable"]) or source["default"])
        token = _ask("GET", url, source["headers"])["access_token"]
    return {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}


def _request(action: dict[str, Any]) -> None:
    headers = _headers(action)
    body = os.path.expandvars(action.get("body", ""))
    if find := action.get("find"):  # Its id was not known when it was asked for.
        listed = _ask("GET", find["url"], headers)["data"]
        body = json.dumps({find["as"]: [one["id"] for one in listed if one.get("name") == find["name"]]})
        time.sleep(1)  # The rate limit.
    url = os.path.expandvars(action["url"])
    _ask(action["method"], url, headers, body.encode() if action["method"] == "POST" else None)


def _ask(method: str, url: str, headers: dict[str, str], body: bytes | None = None) -> Any:
    request = urllib.request.Request(url, body, {"User-Agent": "farcast", **headers}, method=method)
    with urllib.request.urlopen(request, timeout=60) as answer:
        data = json.loads(answer.read() or b"{}")
    if data.get("errors"):
        raise OSError(data["errors"])
    return data


if __name__ == "__main__":
    main(os.path.dirname(os.path.abspath(__file__)))
