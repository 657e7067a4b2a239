"""Finds out which Python and which tools a job's scripts would get from the machine or the image."""

from __future__ import annotations

import json
import os
import re
import sys

from farcast.runner.environments.cache import key_of
from farcast.runner.resources.processes import which
from farcast.runner.shared.files import read_file
from farcast.runner.storage.root import read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypedDict

    from farcast.runner.environments.commands import BuildContext

    class Python(TypedDict):
        """What `probe.describe` gives."""

        executable: str
        version: str
        library: str
        platform: str
        is_system: bool
        has_venv: bool
        sites: list[str]
        packages: dict[str, str]
        scripts: dict[str, str]


_INSPECT = """
say() {{ printf '\\nfarcast %s %s\\n' "$1" "$2"; }}
for name in pip uv ray; do say $name "$(command -v $name || :)"; done
say unversioned "$(command -v python || :)"
for conda in "${{CONDA_EXE-}}" "$(command -v conda || :)" ~/miniconda3/bin/conda ~/miniforge3/bin/conda \\
  ~/anaconda3/bin/conda /opt/conda/bin/conda; do
  if [ -f "$conda" ]; then say conda "$conda"; break; fi
done
for linker in /lib/ld-musl-*; do if [ -e "$linker" ] && [ ! -e /lib64 ]; then say musl yes; fi; done
for name in python3 python {spare}; do
  if path=$(command -v "$name") && "$path" -c {program} 2>/dev/null; then say path "$path"; break; fi
done
"""
_RESTORE_PATH = """
lost=
for folder in {folders}; do case :$PATH: in *:"$folder":*) ;; *) lost=$lost$folder: ;; esac; done
PATH=$lost$PATH
"""
"""A login's files may set PATH anew, as Debian's /etc/profile does. The job's scripts still have the folders."""
_PLAIN_FLAG = re.compile(r"-[eoux]+|pipefail")


class Machine:
    def __init__(self, said: dict[str, str]) -> None:
        self.python: Python | None = json.loads(said["python"]) if "python" in said else None
        self.is_musl = "musl" in said
        self.programs = {name: said[name] for name in ("path", "pip", "uv", "ray", "conda") if said.get(name)}
        """The paths of its tools. `path` is that of its Python."""
        self._has = {*self.programs, *(["python"] if said.get("unversioned") else ())}

    def has(self, programs: list[str]) -> bool:
        return all(
            name in self._has or (name == "venv" and self.python and self.python["has_venv"]) for name in programs
        )


def inspect(context: BuildContext, shell: list[str], *, fresh: bool = False, with_login: bool = False) -> Machine:
    """Asks the job's own shell. That takes longer than a whole warm job, so the answer is kept while it holds.

    `with_login` adds what the login's files put on the PATH, although that shell does not read them.
    """
    shell = ["bash", "-l"] if with_login else shell
    shell = shell if os.path.basename(shell[0]) in ("bash", "zsh", "sh") else ["sh"]
    note = None if fresh else _note_path(context, shell)
    if note and (kept := read_json(note)) and kept["stamps"] == _stamps(context, kept["said"]):
        return Machine(kept["said"])
    import shlex

    spare = "" if context.image else shlex.quote(sys.executable)
    script = _INSPECT.format(program=shlex.quote(_program()), spare=spare)
    if with_login:
        script = _RESTORE_PATH.format(folders=shlex.join(context.env["PATH"].split(os.pathsep))) + script
    output = context.run_script(script, shell)
    said = dict(re.findall(r"(?m)^farcast (\w+) (.*)$", output))
    if note:
        write_json(note, {"said": said, "stamps": _stamps(context, said)})
    return Machine(said)


def describe(context: BuildContext, executable: str) -> Python:
    """Probes an interpreter that is not the machine's, without the user's packages."""
    python: Python = json.loads(context.run([executable, "-I", "-c", _program()]).rpartition("farcast python")[2])
    return python


def _program() -> str:
    return os.fsdecode(read_file(os.path.join(os.path.dirname(__file__), "probe.py")) or b"")


def _note_path(context: BuildContext, shell: list[str]) -> str | None:
    """None if only asking can tell: the shell reads the login's files, or a version manager chooses the Python."""
    path = "" if context.image else which("python3", context.env["PATH"])
    if path is None or not all(map(_PLAIN_FLAG.fullmatch, shell[1:])):
        return None
    if path:
        with open(path, "rb", buffering=0) as file:
            if file.read(2) == b"#!":
                return None
    variables = [context.env.get(name) for name in ("PATH", "PYTHONPATH", "CONDA_EXE")]
    return os.path.join(
        context.cache.folder("notes"), key_of("machine", context.image or os.uname()[1:], path, variables)
    )


def _stamps(context: BuildContext, said: dict[str, str]) -> list[Any]:
    """Installing or removing a package or a program changes one of these."""
    if context.image:  # The note is kept under the image's identity.
        return []
    paths = context.env["PATH"].split(os.pathsep)
    if python := Machine(said).python:
        paths += [python["executable"], *python["sites"]]
    paths.append(os.path.expanduser("~/.local/lib"))
    return [os.stat(path).st_mtime_ns if os.path.exists(path) else None for path in paths]
