"""Runs a job's script on this machine against its Ray cluster. The head logs it, times it and gives the verdict."""

import contextlib
import os
import re
import selectors
import signal
import socket
import subprocess
import time
from typing import Any

from farcast.data.destination import ignored_folder
from farcast.lifecycle import validation
from farcast.lifecycle.context import CommandContext
from farcast.model.errors import UnreachableError
from farcast.model.launch import Launch
from farcast.model.submission import OUTPUTS_FOLDER, Submission
from farcast.runner.protocol import PRIVATE
from farcast.runner.protocol import ray as protocol
from farcast.runner.protocol.events import Phase
from farcast.runner.protocol.wire import Wire
from farcast.runner.shared.files import replace_file
from farcast.transport.tunnel import forwarded

_NOT_STARTED = 127


def drive(context: CommandContext, launch: Launch, call: Phase) -> None:
    """`call` is the head's event that asks for it. Returns at once if another command has come first."""
    submission, route = context.jobs.submission(launch.job), context.route(launch, 0)
    env = _variables(context, launch, submission, call["attempt"])
    script = context.job_file(launch.job, "run.sh")
    replace_file(script, os.fsencode(submission.job.run) + b"\n")
    with (
        forwarded(route, call["addresses"], call["desk"]) as control,
        forwarded(route, call["addresses"], call["client"]) as client,
        socket.create_connection(("127.0.0.1", control)) as link,
    ):
        wire = Wire(link.fileno(), link.fileno())
        try:
            wire.write(protocol.control_key(launch.token))
            wire.send({"drive": True})
            if wire.receive()[0]["yours"]:
                env["RAY_ADDRESS"] = f"ray://127.0.0.1:{client}"
                wire.send({"status": _run([*submission.job.shell, script], env, wire, link)})
                link.recv(1)  # Until the head has it.
        except (EOFError, OSError):
            raise UnreachableError(f"the connection to the Ray cluster of {launch.job} was lost") from None


def _variables(context: CommandContext, launch: Launch, submission: Submission, attempt: int) -> dict[str, str]:
    job, outputs = submission.job, submission.outputs_path(launch.job)
    ignored_folder(os.path.join(submission.origin, OUTPUTS_FOLDER))
    os.makedirs(outputs, exist_ok=True)
    folder = os.path.expanduser(job.workdir.path) if job.workdir and job.workdir.path else submission.origin
    env = {
        "PYTHONUNBUFFERED": "1",
        **{name: value for name, value in os.environ.items() if name not in protocol.OF_ANOTHER_CLUSTER},
        "FARCAST_JOB_ID": launch.job,
        "FARCAST_JOB_NAME": job.name or launch.job,
        "FARCAST_CLUSTER": launch.cluster,
        "FARCAST_ATTEMPT": str(attempt),
        "FARCAST_NODE_RANK": "0",
        "FARCAST_NUM_NODES": str(job.nodes),
        "FARCAST_OUTPUT_DIR": outputs,
        "FARCAST_WORKSPACE": folder,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": protocol.auth_token(launch.token),
        **job.env,
        **{name: value for name, value in validation.secrets_again(context, launch.job).items() if name != PRIVATE},
    }
    made = {name: re.sub(r"\{(\w+)\}", lambda m: env.get(m[1], m[0]), text) for name, text in job.node_env.items()}
    return env | {name: value for name, value in made.items() if name not in job.env}


def _run(command: list[str], env: dict[str, str], wire: Wire, link: socket.socket) -> int:
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        process = subprocess.Popen(command, cwd=env["FARCAST_WORKSPACE"], env=env, start_new_session=True, **pipes)
    except OSError as error:
        wire.send({"stream": "stderr"}, f"{error.filename}: {error.strerror}\n".encode(errors="replace"))
        return _NOT_STARTED
    # Its input closes when this block ends, and also when this process is killed.
    ender = ["sh", "-c", f"read -r _; kill -KILL -{process.pid} 2>/dev/null"]
    with process, subprocess.Popen(ender, stdin=subprocess.PIPE, start_new_session=True):
        _pass_on(process, wire, link)
    return process.returncode


def _pass_on(process: "subprocess.Popen[bytes]", wire: Wire, link: socket.socket) -> None:
    """Sends the script's output to the head until the script has ended, or has had its grace after a stop."""
    deadline = float("inf")
    with selectors.DefaultSelector() as selector:
        for source, name in ((process.stdout, "stdout"), (process.stderr, "stderr"), (link, None)):
            assert source is not None
            selector.register(source, selectors.EVENT_READ, name)
        while time.monotonic() < deadline:
            if process.poll() is not None:
                deadline = min(deadline, time.monotonic() + 1)  # What it left in the background may write for ever.
            if not (ready := selector.select(0.05)) and process.returncode is not None:
                return
            for key, _ in ready:
                if key.data is None:
                    deadline = time.monotonic() + wire.receive()[0]["stop"]
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGTERM)
                elif data := os.read(key.fd, 2**16):
                    wire.send({"stream": key.data}, data)
                else:
                    selector.unregister(key.fileobj)
