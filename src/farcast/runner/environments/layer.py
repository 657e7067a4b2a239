"""A workspace's own virtual environment. It sees a shared one, and takes the project and the scripts' installs."""

from __future__ import annotations

import json
import os

from farcast.runner.protocol import FORMAT
from farcast.runner.shared.files import list_folder, read_file, remove_tree
from farcast.runner.storage import inventory
from farcast.runner.storage.root import read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from farcast.runner.environments.cache import Entry
    from farcast.runner.environments.shared import SharedEnvironments
    from farcast.runner.protocol.environments import Versions

FOLDER = "environment"
"""Its name, beside the workspace."""

_NOT_INHERITED = ("pip", "python", "uv", "conda", "activate", "deactivate")
_INHERITED_SCRIPT = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import runpy

runpy.run_path({path!r}, run_name="__main__")
"""
_ACTIVATE = """export VIRTUAL_ENV={layer} PATH={paths}:"$PATH"
hash -r 2>/dev/null || :
"""
_SHELL = """if [ -n "${{FARCAST_BASH_ENV-}}" ] && [ -f "$FARCAST_BASH_ENV" ]; then . "$FARCAST_BASH_ENV"; fi
# With an argument, after ~/.bashrc: that may have put the machine's Python before this environment's again.
if [ "${{1-}}" = farcast-restore ] && [ "$(command -v python3)" = {machine} ]; then . {layer}/bin/activate; fi
"""
_CONDA_FUNCTION = """conda() {{
  case "${{1-}} ${{2-base}}" in
    "activate base" | "activate "{own} | deactivate*)
      if [ -n "${{FARCAST_CONDA_ACTIVE-}}" ]; then
        eval "$({conda} shell.posix deactivate)"
        unset FARCAST_CONDA_ACTIVE PYTHONUSERBASE
        export VIRTUAL_ENV={layer}
      fi ;;
    activate*)
      conda deactivate
      unset CONDA_PREFIX CONDA_SHLVL CONDA_DEFAULT_ENV
      farcast_conda=$({conda} shell.posix "$@") || return
      eval "$farcast_conda"
      unset VIRTUAL_ENV
      export FARCAST_CONDA_ACTIVE="$CONDA_PREFIX" PYTHONUSERBASE="$CONDA_PREFIX" ;;
    *) {layer}/wrappers/conda "$@"; return ;;
  esac
  hash -r 2>/dev/null || :
}}
"""


class Layer:
    def __init__(self, workspace: str) -> None:
        self.path = os.path.join(os.path.dirname(workspace), FOLDER)
        self._workspace = workspace
        self._record_path, self._inventory = self.path + ".json", self.path + ".inventory"
        self.record: dict[str, Any] = read_json(self._record_path) or {}

    def is_whole(self) -> bool:
        return self.record.get("format") == FORMAT and not inventory.first_missing(self._inventory, self.path)

    def is_on(self, shared: Entry) -> bool:
        return bool(self.record.get("shared") == shared.folder) and self.is_whole()

    def create(self, environments: SharedEnvironments, shared: Entry, setup: str | None) -> None:
        """Starts afresh, so the job's `setup`, whose digest is given, has to run again."""
        from farcast.runner.environments import venvs

        remove_tree(self._record_path)
        for name in list_folder(self.path):  # The folder itself may be mounted in a container.
            remove_tree(os.path.join(self.path, name))
        details = shared.details
        venvs.create(self.path, details["python"], *self._module_path(shared, None))
        python = _quoted(os.path.join(self.path, "bin", "python"))
        for name, path in details["scripts"].items():  # As they are, they would run without this layer.
            if not name.startswith(("pip3", "python")) and name not in _NOT_INHERITED:
                venvs.write(f"{self.path}/bin/{name}", _INHERITED_SCRIPT.format(python=python, path=path), 0o755)
        self._add_projects(environments, shared)
        self.record = {"format": FORMAT, "shared": shared.folder, "setup": setup, "tools": None}
        self.record.update(image=environments.context.image, variables=details["variables"])

    def add_tools(self, environments: SharedEnvironments, shared: Entry, tools: Mapping[str, Entry | None]) -> None:
        """Gives the scripts their tools. A tool that an earlier job was given stays."""
        machine, earlier = environments.machine.programs, self.record["tools"]
        folders = {name: folder for name, folder in (earlier or {}).items() if os.path.isdir(folder)}
        folders.update((name, entry.folder) for name, entry in tools.items() if entry)
        conda = f"{folders['conda']}/bin/conda" if "conda" in folders else None
        conda = machine.get("conda", conda) if "conda" in environments.spec["programs"] else self.record.get("conda")
        pins = environments.spec["pins"]
        if (earlier, self.record.get("conda"), self.record.get("pins")) == (folders, conda, pins and pins["others"]):
            return
        from farcast.runner.environments import venvs

        paths = [f"{self.path}/wrappers", f"{self.path}/bin", shared.details["bin"]]
        if conda:
            paths.append(f"{self.path}/conda/base/bin")
        if "uv" in folders:
            paths.append(folders["uv"])
        venvs.link(
            self.path, shared.details["python"], *self._module_path(shared, folders.get("pip"), conda=bool(conda))
        )
        programs = {"uv": f"{folders['uv']}/uv" if "uv" in folders else machine.get("uv"), "conda": conda}
        self._write_wrappers({**programs, "pip": "pip" if "pip" in folders or "pip" in machine else None})
        words = {"layer": _quoted(self.path), "paths": _quoted(":".join(paths)), "conda": _quoted(conda or "")}
        words["own"] = _quoted(asked["name"] if (asked := environments.spec["conda"]) else "base")
        shell = _SHELL.format(machine=_quoted(machine.get("path", "")), **words)
        venvs.write(f"{self.path}/bin/activate", _ACTIVATE.format(**words))
        venvs.write(f"{self.path}/shell.sh", shell + (_CONDA_FUNCTION.format(**words) if conda else ""))
        if conda:
            venvs.write(f"{self.path}/conda/etc/profile.d/conda.sh", _CONDA_FUNCTION.format(**words))
            venvs.write(f"{self.path}/wrappers/activate", _CONDA_FUNCTION.format(**words) + 'conda activate "$@"\n')
        venvs.write(f"{self.path}/pins.json", json.dumps(pins["others"] if pins else {}))
        self.record.update(tools=folders, conda=conda, pins=pins and pins["others"], paths=paths)
        self.take_inventory()
        write_json(self._record_path, self.record)

    def has_changed(self) -> bool:
        """Whether anything has been installed or removed since the inventory was taken."""
        prefixes = [self.path, f"{self.path}/conda/base"]
        prefixes += [f"{self.path}/conda/envs/{name}" for name in list_folder(f"{self.path}/conda/envs")]
        known = inventory.load(self._inventory)
        for prefix in filter(os.path.isdir, prefixes):
            libraries = [f"{prefix}/lib/{name}" for name in list_folder(f"{prefix}/lib") if name.startswith("python3")]
            for folder in (f"{prefix}/conda-meta", *(f"{library}/site-packages" for library in libraries)):
                names = set(list_folder(folder)) - {"__pycache__"}
                if not os.path.islink(os.path.dirname(folder)) and names != known.get(folder[len(self.path) :], set()):
                    return True
        return False

    def take_inventory(self) -> None:
        inventory.save(self._inventory, inventory.scan(self.path, [f"{self.path}/install.lock"]))

    def variables(self, env: Mapping[str, str], downloads: str) -> dict[str, str]:
        """Returns the job's variables with the layer active. `downloads` is where the scripts' tools keep theirs."""
        venv, (first, _, rest) = f"{self._workspace}/.venv/bin", env["PATH"].partition(os.pathsep)
        paths = [venv, *self.record["paths"], rest] if first == venv else [*self.record["paths"], env["PATH"]]
        defaults = {"PIP_CACHE_DIR": f"{downloads}/pip", "UV_CACHE_DIR": f"{downloads}/uv"}
        defaults.update(UV_PYTHON_INSTALL_DIR=f"{self.path}/pythons", PIP_DISABLE_PIP_VERSION_CHECK="1")
        own = {
            "PATH": os.pathsep.join(paths),
            "VIRTUAL_ENV": self.path,
            "FARCAST_ENVIRONMENT": self.path,
            "PIP_USER": "0",
        }
        if self.record["conda"]:
            defaults.update(CONDA_PKGS_DIRS=f"{downloads}/conda", CONDA_ALWAYS_YES="true", CONDA_REGISTER_ENVS="false")
            own["CONDA_ENVS_PATH"] = os.pathsep.join(
                filter(None, [f"{self.path}/conda/envs", env.get("CONDA_ENVS_PATH")])
            )
            own.update(BASH_ENV=f"{self.path}/shell.sh", FARCAST_BASH_ENV=env.get("BASH_ENV", ""))
        return {**defaults, **env, **self.record["variables"], **own}

    def versions(self, shared: Entry) -> Versions:
        from farcast.runner.environments.versions import in_prefix

        details, base, envs = shared.details, in_prefix(f"{self.path}/conda/base"), f"{self.path}/conda/envs"
        others = {name: in_prefix(f"{envs}/{name}") for name in list_folder(envs) if not name.startswith(".")}
        if os.path.exists(f"{self._workspace}/.venv/pyvenv.cfg"):
            others[".venv"] = in_prefix(f"{self._workspace}/.venv")
        packages = {**details["packages"], **in_prefix(self.path)["packages"]}
        return {
            "format": FORMAT,
            "python": details["python"]["version"],
            "packages": packages,
            "conda": details["conda"],
            "inherited": {name: version for name, version in details["inherited"].items() if name not in packages},
            "others": {**others, "base": base} if base["conda"] else others,
        }

    def _module_path(self, shared: Entry, pip: str | None, *, conda: bool = False) -> tuple[list[str], ...]:
        """Returns the folders behind the layer's own, those that satisfy requirements, and those to hide."""
        details = shared.details
        base = [f"{self.path}/conda/base/lib/{details['python']['library']}/site-packages"] if conda else []
        tools = [pip] if pip else []
        counted = [*base, details["site"], *details["counted"], *tools]
        return list(dict.fromkeys([*counted, *details["inherited_sites"]])), counted, details["hidden"]

    def _add_projects(self, environments: SharedEnvironments, shared: Entry) -> None:
        """They are editable, so that a job imports its own snapshot's code."""
        from farcast.runner.environments import installing, venvs

        plain = [project["folder"] for project in environments.spec["projects"] if not project["packaged"]]
        roots = [
            os.path.normpath(os.path.join(self._workspace, folder, part)) for folder in plain for part in ("src", "")
        ]
        site = venvs.site_packages(self.path, shared.details["python"])
        venvs.write(os.path.join(site, "farcast_projects.pth"), "".join(f"{root}\n" for root in roots))
        if projects := shared.details["projects"]:
            environments.uv.sources.use_client_settings(shared.details["is_lent"])
            installer = installing.Installer(environments.uv, environments.spec, self._workspace, ())
            installer.install_projects(os.path.join(self.path, "bin", "python"), projects)

    def _write_wrappers(self, programs: Mapping[str, str | None]) -> None:
        from farcast.runner.environments import installing, venvs

        venvs.write(wrapper := f"{self.path}/wrapper.py", os.fsdecode(read_file(installing.WRAPPER) or b""))
        for name, tool in (("pip", "pip"), ("pip3", "pip"), ("uv", "uv"), ("conda", "conda"), ("mamba", "conda")):
            if program := programs[tool]:
                words = " ".join(map(_quoted, (f"{self.path}/bin/python", wrapper, tool, program)))
                venvs.write(f"{self.path}/wrappers/{name}", f'#!/bin/sh\nexec {words} "$@"\n', 0o755)


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"
