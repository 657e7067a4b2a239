"""A program that stands between a script and pip, uv or conda, so that installs land in the workspace's layer.

It is copied into the environment, and run by that environment's Python as `wrapper.py TOOL PROGRAM ARGUMENT...`.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_INSTALLS = ("install", "uninstall", "sync", "list", "freeze", "show", "check", "tree")
_NAMES_A_TARGET = re.compile(r"(-p|-t|--python|--target|--prefix)(=|$)")
_NAMES_AN_INDEX = re.compile(r"(?m)(^|\s)(-i|--index-url|--default-index)[=\s]")
_CHANGES_PACKAGES = ("install", "update", "upgrade", "remove", "uninstall")
_STUB = "farcast-stub"


def pip(_: str, arguments: list[str]) -> int:
    with _locked(os.path.join(sys.prefix, "install.lock")):
        return subprocess.call([sys.executable, "-m", "pip", *(word for word in arguments if word != "--user")])


def uv(program: str, arguments: list[str]) -> int:
    """`uv pip` acts on the `python` that the script would run, also with `--system`."""
    if os.path.exists(own := os.path.join(sys.prefix, "bin", "uv")):
        program = own
    # pip's certificates and proxy are for uv alone, and not for everything that the job does.
    if "FARCAST_CERTIFICATES" in os.environ:
        os.environ["SSL_CERT_FILE"] = os.environ["FARCAST_CERTIFICATES"]
    if "FARCAST_PROXY" in os.environ:
        os.environ["HTTP_PROXY"] = os.environ["HTTPS_PROXY"] = os.environ["FARCAST_PROXY"]
    os.environ.setdefault("UV_SYSTEM_CERTS", "1" if os.path.isdir("/etc/ssl/certs") else "0")
    words = [word for word in arguments if not word.startswith("-")]
    if words[:1] != ["pip"] or not set(words[1:2]) & set(_INSTALLS):
        os.execv(program, [program, *arguments])
    files = [name for flag, name in zip(arguments, arguments[1:]) if flag in ("-r", "--requirement", "--requirements")]
    if any(_NAMES_AN_INDEX.search(text) for text in [" ".join(arguments), *map(_text, files)]):
        for name in ("UV_INDEX_URL", "UV_EXTRA_INDEX_URL"):  # uv would prefer these to a file's own index.
            os.environ.pop(name, None)
    if any(map(_NAMES_A_TARGET.match, arguments)):
        os.execv(program, [program, *arguments])
    python = shutil.which("python") or sys.executable
    arguments = [word for word in arguments if word not in ("--system", "--user")] + ["--python", python]
    os.environ["UV_SYSTEM_PYTHON"] = "0"
    if os.path.dirname(python) != os.path.join(sys.prefix, "bin"):
        os.execv(program, [program, *arguments])
    return build(program, arguments)


def build(program: str, arguments: list[str]) -> int:
    with _locked(os.path.join(sys.prefix, "install.lock")), _stubs():
        return subprocess.call([program, *arguments])


def conda(program: str, arguments: list[str]) -> int:
    """What a script installs into `base` goes into a conda environment that the layer's Python sees."""
    command, home = arguments[0] if arguments else "", os.path.join(sys.prefix, "conda")
    if command in ("init", "tos") or command.startswith("shell."):
        return 0
    if arguments[:2] == ["info", "--base"]:
        print(home)
        return 0
    if command not in (*_CHANGES_PACKAGES, "create", "env"):
        os.execv(program, [program, *arguments])
    match = re.search(r"(?:^| )(?:-n|--name|-p|--prefix)[= ](\S+)", " ".join(arguments))
    name = match[1] if match else os.environ.get("FARCAST_CONDA_ACTIVE", "base")
    if name == "base" and command in _CHANGES_PACKAGES:
        base = os.path.join(home, "base")
        rest = (" ".join(arguments).replace(match[0], "").split() if match else arguments)[1:]
        if command not in ("install", "update") or {"conda", "--all"} & set(rest):
            return 0  # These would change conda itself, which other jobs share.
        python = f"python={sys.version_info[0]}.{sys.version_info[1]}"
        arguments = ["install" if os.path.isdir(base) else "create", "--prefix", base, python, *rest]
    # Jobs share conda's downloads, and conda does not lock them.
    with _locked(os.environ["CONDA_PKGS_DIRS"].partition(",")[0] + ".lock"):
        return _conda_with_pins([program, *arguments], os.path.basename(name))


def _conda_with_pins(command: list[str], name: str) -> int:
    """In a rerun, a new environment gets the versions that it had at the end of the first run."""
    pins: dict[str, Any] = json.loads(_text(os.path.join(sys.prefix, "pins.json")) or "{}").get(name, {})
    pinned = "&".join(f"{package}=={version}" for package, version in pins.get("conda", {}).items())
    if not pinned or subprocess.call(command, env={**os.environ, "CONDA_PINNED_PACKAGES": pinned}):
        return subprocess.call(command)
    python = os.path.join(sys.prefix, "conda", "envs", name, "bin", "python")
    if command[1] == "create" and pins["packages"] and os.path.exists(python):
        wanted = [f"{one}{' ' if version[0] == '@' else '=='}{version}" for one, version in pins["packages"].items()]
        subprocess.call([python, "-m", "pip", "install", "--quiet", "--no-deps", *wanted])
    return 0


@contextlib.contextmanager
def _stubs() -> Iterator[None]:
    """uv looks only at an environment's own folder, so each package that it inherits gets its metadata there."""
    own = sysconfig.get_path("purelib")
    _remove_stubs(own)
    present = {_name(entry) for entry in os.listdir(own) if entry.endswith(".dist-info")}
    for folder in filter(os.path.isdir, importlib.import_module("_farcast_site").COUNTED):
        for entry in os.listdir(folder):
            stem, _, ending = entry.rpartition(".")
            if ending not in ("dist-info", "egg-info") or "-" not in stem or _name(entry) in present:
                continue
            path = os.path.join(folder, entry)
            metadata = next(filter(os.path.isfile, (f"{path}/METADATA", f"{path}/PKG-INFO", path)), None)
            if metadata:
                present.add(_name(entry))
                os.mkdir(stub := os.path.join(own, name := "-".join(stem.split("-")[:2]) + ".dist-info"))
                files = {_STUB: "", "METADATA": _text(metadata), "RECORD": ""}
                files["RECORD"] = "".join(f"{name}/{file},,\n" for file in files)
                # An install from a folder or from conda's build would not satisfy a requirement by name.
                if '"vcs_info"' in (origin := _text(f"{path}/direct_url.json")):
                    files.update({"direct_url.json": origin, "RECORD": f"{files['RECORD']}{name}/direct_url.json,,\n"})
                for file, text in files.items():
                    with open(os.path.join(stub, file), "w", encoding="utf-8") as written:
                        written.write(text)
    try:
        yield
    finally:
        _remove_stubs(own)


def _remove_stubs(folder: str) -> None:
    for entry in os.listdir(folder):
        if entry.endswith(".dist-info") and os.path.exists(os.path.join(folder, entry, _STUB)):
            shutil.rmtree(os.path.join(folder, entry))


def _name(entry: str) -> str:
    return re.sub(r"[_.]+", "-", entry.partition("-")[0]).lower()


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """The nodes of a batch job share one layer. An install that a build script starts already has the lock."""
    if os.environ.get("FARCAST_INSTALLING") == path:
        yield
        return
    os.environ["FARCAST_INSTALLING"] = path
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _text(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read()


if __name__ == "__main__":
    tools = {"pip": pip, "uv": uv, "build": build, "conda": conda}
    sys.exit(tools[sys.argv[1]](sys.argv[2], sys.argv[3:]))
