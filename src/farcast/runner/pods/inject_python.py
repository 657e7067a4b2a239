"""`python3 -c THIS LAUNCHER` copies the running Python, with its C library, for an image that has none."""

import os
import shutil
import sys
import sysconfig

_NATIVE = ("ctypes", "fcntl", "hashlib", "json", "select", "socket", "ssl", "struct", "subprocess", "zlib")
"""Importing these maps every library that the runner needs."""


def inject(launcher: str) -> None:
    home, library = os.path.dirname(launcher), sysconfig.get_path("stdlib")
    unwanted = shutil.ignore_patterns("site-packages", "test", "config-*", "idlelib", "tkinter", "ensurepip")
    shutil.copytree(
        library,
        f"{home}/lib/{os.path.basename(library)}",
        ignore=unwanted,
        dirs_exist_ok=True,
        ignore_dangling_symlinks=True,
    )
    os.makedirs(f"{home}/bin", exist_ok=True)
    shutil.copy(sys.executable, f"{home}/bin/python3")
    for name in _NATIVE:
        __import__(name)
    with open("/proc/self/maps") as maps:
        mapped = {line.split()[-1] for line in maps if ".so" in line and library not in line}
    for path in mapped:  # Under each of its names, since it is asked for by that of a link.
        folder = os.path.dirname(path)
        for name in (name for name in os.listdir(folder) if os.path.realpath(f"{folder}/{name}") == path):
            shutil.copy(path, f"{home}/lib/{name}")
    linker = next(os.path.basename(path) for path in mapped if os.path.basename(path).startswith("ld-"))
    with open(launcher, "w") as file:
        file.write(f'#!/bin/sh\nexec {home}/lib/{linker} --library-path {home}/lib {home}/bin/python3 "$@"\n')
    os.chmod(launcher, 0o755)


if __name__ == "__main__":
    inject(sys.argv[1])
