"""Makes a virtual environment that also sees the packages of other folders. It needs no `venv` module."""

from __future__ import annotations

import os

from farcast.runner.shared.files import remove_file, remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from farcast.runner.environments.machine import Python

_SITE_MODULE = '''"""Written by Farcast. Puts the environments that this one builds on behind it on the module path."""

import site
import sys

FOLDERS = {folders!r}
COUNTED = {counted!r}  # A package in one of these satisfies a requirement.
HIDDEN = {hidden!r}

sys.path[:] = [path for path in sys.path if path not in FOLDERS + HIDDEN]
# This environment's editable projects come before a copy that another folder has.
sys.meta_path.sort(key=lambda finder: not finder.__module__.startswith("__editable__"))
for folder in FOLDERS:
    site.addsitedir(folder)
# pip refuses `--user` in a virtual environment.
if "--user" in sys.argv and getattr(sys, "orig_argv", [])[1:3] == ["-m", "pip"]:
    sys.argv.remove("--user")
'''


def site_packages(folder: str, python: Python) -> str:
    return os.path.join(folder, "lib", python["library"], "site-packages")


def create(folder: str, python: Python, parents: Sequence[str], counted: Sequence[str], hidden: Sequence[str]) -> None:
    """`hidden` are folders that `PYTHONPATH` names, and that hold packages for another Python."""
    site = site_packages(folder, python)
    os.makedirs(site, exist_ok=True)
    os.makedirs(os.path.join(folder, "bin"), exist_ok=True)
    os.symlink("lib", os.path.join(folder, "lib64"))
    os.symlink(python["executable"], os.path.join(folder, "bin", "python"))
    for name in ("python3", python["library"]):
        os.symlink("python", os.path.join(folder, "bin", name))
    home = os.path.dirname(python["executable"])
    settings = f"home = {home}\ninclude-system-site-packages = false\nversion = {python['version']}\n"
    write(os.path.join(folder, "pyvenv.cfg"), settings)
    link(folder, python, parents, counted, hidden)


def link(folder: str, python: Python, parents: Sequence[str], counted: Sequence[str], hidden: Sequence[str]) -> None:
    site = site_packages(folder, python)
    remove_tree(os.path.join(site, "__pycache__"))  # Byte code is trusted for a file written within the same second.
    module = _SITE_MODULE.format(folders=list(parents), counted=list(counted), hidden=list(hidden))
    write(os.path.join(site, "_farcast_site.py"), module)
    write(os.path.join(site, "zz_farcast.pth"), "import _farcast_site\n")  # Python reads these files by name.


def write(path: str, text: str, mode: int = 0o644) -> None:
    """Whatever the umask, since a container's user has to read it."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    remove_file(path)
    with open(path, "wb") as file:
        file.write(os.fsencode(text))
    os.chmod(path, mode)
