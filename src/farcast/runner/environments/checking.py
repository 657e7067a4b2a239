"""Asks on the client whether a job's dependencies can be solved for a Linux machine, before one is rented.

It runs no package's code, so it knows nothing of packages that publish only their source.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile

from farcast.runner.environments import conda, interpreters, requirements
from farcast.runner.environments.commands import ToolError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.environments.uv import Uv
    from farcast.runner.protocol.environments import EnvironmentSpec, Line

_LIKELY = ("3.12", "3.10", "3.14")
"""For a job that names no Python. It is refused only if none of these will do."""
_CANNOT_TELL = re.compile(r"(?i)usable\s+wheels|building\s+from\s+source|unauthorized|forbidden|could not be queried")


def problem(uv: Uv, spec: EnvironmentSpec, arch: str) -> str | None:
    """Returns why the job cannot run, or None if it may."""
    request = line["text"] if (line := spec["python"] or spec["requires_python"]) else None
    if asked := spec["conda"]:
        specs = [one["text"] for one in asked["packages"]]
        platform = "linux-64" if arch == "x86_64" else "linux-aarch64"
        try:
            conda.create(uv, None, specs, asked["channels"], platform=platform)
        except ToolError as error:
            if "Cannot solve" in str(error):
                return requirements.explain(str(error), asked["packages"], "conda")
        return None
    lines = [one for one in (*spec["requirements"], *spec["mentions"]) if _is_checkable(one)]
    if any("***@" in one["text"] for one in spec["requirements"]) or not any(one["text"][0] != "-" for one in lines):
        return None
    complaints = []
    for version in [interpreters.one_version(request)] if spec["python"] and request else _LIKELY:
        if (complaint := _complaint(uv, lines, spec["constraints"], version, arch)) is None:
            return None
        complaints.append(complaint)
    return requirements.explain(complaints[0], [*lines, *spec["constraints"]], "uv")


def _is_checkable(line: Line) -> bool:
    text = line["text"]
    return bool(requirements.name_of(text) and "@" not in text) or (text.startswith("-") and not text.startswith("-e"))


def _complaint(uv: Uv, lines: list[Line], constraints: list[Line], version: str, arch: str) -> str | None:
    texts, options = requirements.split_options([line["text"] for line in lines], "/nowhere", uv.context.env)
    if "find-links" in options and "://" not in options["find-links"]:
        return None
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (("wanted.txt", texts), ("limits.txt", [line["text"] for line in constraints])):
            with open(os.path.join(folder, name), "w", encoding="utf-8") as file:
                file.write("\n".join(content))
        target = [f"--python-version={version}", f"--python-platform={arch}-manylinux_2_39", "--python", sys.executable]
        try:
            command = ("pip", "compile", "wanted.txt", "-c", "limits.txt", "--no-build", *target)
            uv.run(*command, asked=options, folder=folder, quiet=True)
        except ToolError as error:
            return str(error) if "No solution found" in str(error) and not _CANNOT_TELL.search(str(error)) else None
    return None
