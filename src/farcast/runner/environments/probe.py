"""A program that prints what the Python that runs it is and has, as JSON. It runs in an image too, with any Python."""

from __future__ import annotations

import importlib.util
import json
import os
import site
import sys
import sysconfig


def is_python_script(path: str) -> bool:
    """Installers write a long path to the interpreter as a shell line that Python reads as a string."""
    try:
        with open(path, "rb") as file:
            start = file.read(512)
    except OSError:
        return False
    return start.startswith(b"#!") and (b"python" in start.partition(b"\n")[0] or b"\n'''exec' " in start)


def scripts_in(folder: str) -> dict[str, str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return {name: path for name in names if is_python_script(path := os.path.join(folder, name))}


def packages_in(folder: str) -> dict[str, str]:
    """Returns each package's version, by its normalised name."""
    found = {}
    for entry in os.listdir(folder) if os.path.isdir(folder) else ():
        stem, _, ending = entry.rpartition(".")
        if ending in ("dist-info", "egg-info") and "-" in stem:
            name, version = stem.split("-")[:2]
            found[name.lower().replace("_", "-").replace(".", "-")] = version
    return found


def describe() -> dict[str, object]:
    sites = [
        folder for folder in sys.path if os.path.isabs(folder) and (folder.endswith("-packages") or packages_in(folder))
    ]
    scripts = scripts_in(sysconfig.get_path("scripts"))
    if site.ENABLE_USER_SITE:
        scripts.update(scripts_in(os.path.join(site.getuserbase(), "bin")))
    return {
        "executable": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
        "version": ".".join(map(str, sys.version_info[:3])),
        "library": f"python{sys.version_info[0]}.{sys.version_info[1]}" + ("t" if "t" in sys.abiflags else ""),
        "platform": f"{sysconfig.get_platform()} {sysconfig.get_config_var('SOABI')}",
        "is_system": sys.prefix == "/usr" and not os.environ.get("PYTHONPATH"),
        "has_venv": importlib.util.find_spec("ensurepip") is not None,
        "sites": sites,
        "packages": {name: version for folder in reversed(sites) for name, version in packages_in(folder).items()},
        "scripts": scripts,
    }


if __name__ == "__main__":
    print("\nfarcast python", json.dumps(describe()))
