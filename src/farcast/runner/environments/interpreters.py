"""Gets a Python of the version that a job asks for: the machine's, else uv's download, else conda-forge's."""

from __future__ import annotations

import os
import re

from farcast.runner.environments import conda, machine
from farcast.runner.environments.cache import tool_key
from farcast.runner.environments.commands import ToolError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from farcast.runner.environments.cache import Entry
    from farcast.runner.environments.machine import Python
    from farcast.runner.environments.uv import Uv

USUAL = "3.12"
"""For an image that has no Python, and a job that names none."""
_CLAUSE = re.compile(r"\s*(~=|==|!=|<=|>=|<|>|)\s*(\d+(?:\.\d+)*)(\.\*)?\s*")
_MINORS = (12, 13, 11, 10, 14, 9, 8, 15)
"""The order in which a range is tried. Wheels come late for the newest."""


def satisfies(version: str, request: str) -> bool:
    """`request` is the start of a version, such as `3.12`, or a range as `requires-python` has it."""
    have = tuple(map(int, version.split(".")))
    for clause in request.split(","):
        if not (match := _CLAUSE.fullmatch(clause)):
            return False
        want = tuple(map(int, match[2].split(".")))
        starts, full = have[: len(want)] == want, want + (0,) * (3 - len(want))
        holds = {"": starts, "==": starts, "!=": not starts, "<": have < full, "<=": have <= full or starts}
        holds.update({">": have > full, ">=": have >= full, "~=": have >= full and have[: len(want) - 1] == want[:-1]})
        if not holds[match[1]]:
            return False
    return True


def one_version(request: str) -> str:
    """Returns the version to fetch for a range."""
    if re.fullmatch(r"\d+\.\d+(\.\d+)?", bare := request.strip("= ")):
        return bare
    return next((f"3.{minor}" for minor in _MINORS if satisfies(f"3.{minor}.99", request)), request)


def minor_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def wanted_by(complaint: str) -> str | None:
    """Returns the version of Python that uv says the dependencies need, if that is why it failed."""
    said = " ".join(complaint.split())
    if match := re.search(r"(?:does not satisfy|requires) Python ?([<>=~!].+?),? and ", said):
        return one_version(match[1])
    if (match := re.search(r"with the following Python ABI tags?: (.*)", said)) and (
        offered := re.findall(r"`cp3(\d+)`", match[1])
    ):
        return next((f"3.{minor}" for minor in _MINORS if str(minor) in offered), None)
    return None


def obtain(uv: Uv, version: str, *, is_musl: bool) -> tuple[Python, Entry]:
    """Returns an interpreter of Farcast's own, which has the `venv` module and the headers for compiling."""
    context = uv.context

    def build(folder: str) -> dict[str, Any]:
        context.say(f"Fetching Python {version}")
        try:
            # Many sites reach a package index and nothing else, so this attempt must fail soon.
            hurry = {"UV_HTTP_RETRIES": "0", "UV_HTTP_CONNECT_TIMEOUT": "5"}
            place = {"UV_PYTHON_INSTALL_DIR": folder}
            uv.run("python", "install", "--no-bin", "--no-config", version, variables={**hurry, **place}, quiet=True)
            found = uv.run("python", "find", "--managed-python", "--no-project", "--system", version, variables=place)
            executable = found.strip()
        except ToolError as first:
            try:
                conda.create(uv, prefix := os.path.join(folder, "conda"), [f"python={version}"], ["conda-forge"])
            except ToolError as second:
                raise ToolError(f"uv: {str(first).splitlines()[0]}\nconda-forge: {second}") from None
            executable = os.path.join(prefix, "bin", "python")
        try:
            return {"python": machine.describe(context, executable)}
        except ToolError as error:
            if context.image and re.search(r"(?i)not found|no such file", str(error)):
                raise ToolError("the image lacks the C library that it needs. Choose one with Python") from None
            raise

    entry = context.cache.obtain(tool_key("python", version, is_musl), build, context.check)
    return entry.details["python"], entry
