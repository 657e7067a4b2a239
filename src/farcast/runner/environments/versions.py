"""Lists the versions that a job runs with, and says where they differ from those that it was to repeat."""

from __future__ import annotations

import os

from farcast.runner.environments import probe
from farcast.runner.shared.files import list_folder
from farcast.runner.shared.indexes import LOGIN
from farcast.runner.storage.root import read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from farcast.runner.protocol.environments import Installed, Versions


def origins(site: str) -> dict[str, dict[str, Any]]:
    """Returns where each package came from, for those that did not come from an index."""
    found = {}
    for entry in list_folder(site):
        if entry.endswith(".dist-info") and (origin := read_json(os.path.join(site, entry, "direct_url.json"))):
            found[entry.partition("-")[0].lower().replace("_", "-").replace(".", "-")] = origin
    return found


def pip_packages(site: str) -> dict[str, str]:
    """Leaves out what came from the job's own files, which a rerun has anyway."""
    packages = probe.packages_in(site)
    for name, origin in origins(site).items():
        url = origin["url"] if "vcs_info" in origin and "git@" in origin["url"] else LOGIN.sub("***", origin["url"])
        place = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        if "vcs_info" in origin:
            packages[name] = f"@ {origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}{place}"
        elif url.startswith("file:"):
            packages.pop(name, None)
        else:
            packages[name] = f"@ {url}{place}"
    return packages


def conda_packages(prefix: str) -> dict[str, str]:
    names = (name[:-5] for name in list_folder(os.path.join(prefix, "conda-meta")) if name.endswith(".json"))
    return {parts[0]: parts[1] for name in names if len(parts := name.rsplit("-", 2)) == 3}


def in_prefix(prefix: str) -> Installed:
    """Returns what a conda or virtual environment has."""
    conda, packages = conda_packages(prefix), {}
    for name in list_folder(library := os.path.join(prefix, "lib")):
        if name.startswith("python3") and not os.path.islink(os.path.join(library, name)):
            packages.update(pip_packages(os.path.join(library, name, "site-packages")))
    return {"conda": conda, "packages": {name: one for name, one in packages.items() if conda.get(name) != one}}


def differences(earlier: Versions, now: Versions) -> list[str]:
    """Returns a phrase for each package that both have, in different versions."""

    def flat(versions: Versions) -> dict[str, str]:
        found = {"Python": versions["python"], **versions["inherited"], **versions["conda"], **versions["packages"]}
        for name, other in versions["others"].items():
            found.update(
                (f"{one} in {name}", version) for one, version in {**other["conda"], **other["packages"]}.items()
            )
        return found

    before, after = flat(earlier), flat(now)
    return [
        f"{name} {after[name]}, not {version}"
        for name, version in before.items()
        if after.get(name, version) != version
    ]
