"""Turns what a node says about itself into the lines of `farcast doctor`."""

import time

from farcast.model.errors import FarcastError
from farcast.model.status import Finding
from farcast.model.units import counted, format_bytes
from farcast.runner.protocol.answers import Equipment, Examination
from farcast.schedulers.fitting import describe_machine

_LITTLE_DISK = 2
_LARGE_SKEW = 120


def findings(subject: str, answer: Examination | FarcastError) -> list[Finding]:
    if isinstance(answer, FarcastError):
        return [Finding(subject, "error", str(answer))]
    facts, equipment = answer["facts"], answer["equipment"]
    found = [Finding(subject, "ok", f"{describe_machine(facts)}; Python {facts['python']}; {facts['root']}")]
    found.append(Finding(subject, "ok", _described(equipment)))
    if (cached := answer["environments"])["bytes"]:
        usage = f"{counted(cached['count'], 'environment')}, {format_bytes(cached['bytes'])} with tools and downloads"
        found.append(Finding(subject, "ok", f"{usage}. `farcast gc` frees those that no job uses."))
    if not facts["bash"]:
        found.append(Finding(subject, "error", "`bash` is not on the PATH. Install it."))
    warnings = [
        *answer.get("lacks", ()),
        *(f"{problem}. Jobs with an `image` cannot use it." for problem in equipment["broken"]),
        facts["gpu_problem"] and f"{facts['gpu_problem']}. Its GPUs cannot be leased until the driver works.",
        facts["disk_free"] < _LITTLE_DISK
        and f"only {facts['disk_free']:.1f} GB is free under {facts['root']}. Run `farcast gc`, or set `root`.",
        abs(skew := facts["time"] - time.time()) > _LARGE_SKEW
        and f"its clock is {skew:+.0f}s off this machine's, and so are the times shown for its jobs.",
        answer["kills_on_logout"]
        and "systemd ends your processes when you log out, detached jobs included. Run `loginctl enable-linger` there, "
        "and ask for `KillUserProcesses=no`.",
    ]
    return found + [Finding(subject, "warning", warning) for warning in warnings if warning]


def _described(equipment: Equipment) -> str:
    engines = ", ".join(equipment["engines"]) or "no container engine, so no `image`"
    fuse = f"no `mode: stream`, as {equipment['fuse_lack']}" if equipment["fuse_lack"] else "FUSE"
    rclone = equipment["rclone"] or "no recent rclone, which the first job with a bucket installs"
    return f"{engines}; {fuse}; {rclone}"
