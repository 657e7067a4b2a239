"""Writes a first job file that fits a folder."""

import json
import os
import re
import shlex

from farcast.formats.files import NATIVE_NAMES, find_job_file
from farcast.model.errors import InputError

_ENTRY_POINTS = ("train.py", "main.py", "run.py", "finetune.py", "train.sh", "run.sh")
_DISTRIBUTED = re.compile(r"init_process_group|DistributedDataParallel|torchrun")

_TEMPLATE = """\
# Run this with `farcast run`, or elsewhere with `farcast run --on ssh://user@host`.
# Only `run` is required. This folder is uploaded, without what git or .farcastignore ignores.
name: {name}

# nodes: 2
# resources:              # per node; all are minimums
#   gpus: 1               # or H100:8. A job sees only the GPUs that it asks for.
#   memory: 16GB

# env:
#   LR: 3e-4
# secrets: [HF_TOKEN]     # from `farcast secrets set HF_TOKEN`, else from your environment

# inputs:                 # path on the node: a file or folder here
#   data: ~/datasets/corpus
# outputs:                # path on the node: a folder here. $FARCAST_OUTPUT_DIR always comes back.
#   checkpoints: ./results

# Farcast builds this environment on each node, once.
{environment}

# setup: ./download.sh    # runs once per workspace, and again when it or a dependency file changes

run: {run}

# timeout: 2h
# retry: 3
"""


def init(folder: str | os.PathLike[str] = ".", *, force: bool = False) -> str:
    """Returns the path of the new file. One that exists is replaced only with `force`."""
    folder = os.fspath(folder)
    if not os.path.isdir(folder):
        raise InputError(f"{folder} is not a folder. Make it first.")
    existing = find_job_file(folder)
    if existing and not force:
        raise InputError(f"{existing} exists already. Edit it, or replace it with `--force`.")
    path = existing or os.path.normpath(os.path.join(folder, NATIVE_NAMES[0]))
    name = re.sub(r"[^\w.-]+", "-", os.path.basename(os.path.abspath(folder)), flags=re.ASCII).strip("-")[:60] or "job"
    try:
        names = set(os.listdir(folder))
        text = _TEMPLATE.format(
            name=_scalar(name), environment=_environment(folder, names), run=_scalar(_run(folder, names))
        )
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose a folder of yours.") from None
    return path


def _environment(folder: str, names: set[str]) -> str:
    is_project = re.search(r"^\[(project|build-system)\]", _text(folder, "pyproject.toml"), re.M)
    files = ["pyproject.toml"] if is_project and "uv.lock" in names else []
    files += [name for name in ("requirements.txt", "environment.yml", "environment.yaml") if name in names]
    files += ["pyproject.toml"] if is_project else ["setup.py"] if "setup.py" in names else []
    version = re.search(r"^3\.\d+(\.\d+)?$", _text(folder, ".python-version"), re.M)
    python = f'python: "{version[0]}"' if version else '# python: "3.12"'
    return f"{python}\ndependencies: {files[0]}" if files else f"{python}\n# dependencies: [numpy, torch]"


def _run(folder: str, names: set[str]) -> str:
    scripts = sorted(name for name in names if name.endswith(".py") and name != "setup.py" and name.isprintable())
    entry = next((name for name in _ENTRY_POINTS if name in names), scripts[0] if len(scripts) == 1 else None)
    if entry is None:
        return "echo Hello from $(hostname)"
    program = (
        "bash" if entry.endswith(".sh") else "torchrun" if _DISTRIBUTED.search(_text(folder, entry)) else "python3"
    )
    return f"{program} {shlex.quote(entry)}"


def _text(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), encoding="utf-8-sig", errors="replace") as file:
            return file.read(2**20)
    except OSError:
        return ""


def _scalar(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z][\w .$()/-]*", text) and text.lower() != "null"
    return text if plain else json.dumps(text, ensure_ascii=False)
