"""Chooses among the engines that a node has."""

from __future__ import annotations

import os

from farcast.runner.containers import pyxis
from farcast.runner.containers.apptainer import Apptainer, is_file_image
from farcast.runner.containers.base import Gpus
from farcast.runner.containers.docker import Docker, Podman
from farcast.runner.resources.processes import which
from farcast.runner.shared import programs
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.containers.base import Container
    from farcast.runner.protocol.spec import ImageSpec
    from farcast.runner.storage.root import Root

_PROGRAMS = {"docker": ["docker"], "podman": ["podman"], "apptainer": ["apptainer", "singularity"]}
_ORDERS = {
    "auto": ["docker", "podman", "apptainer"],
    "pbs": ["apptainer", "docker", "podman"],
    "slurm": ["pyxis", "apptainer", "docker", "podman"],
}
"""The order in which engines are tried. A batch system prefers those whose images all nodes can share."""
_TIMEOUT = 30


def choose(image: ImageSpec) -> tuple[type[Container], str]:
    """The first engine that works, and its program."""
    name = image["name"]
    only_apptainer = is_file_image(name) or ("://" in name and not name.startswith("docker://"))
    if image["engine"] not in _ORDERS:
        engines = [image["engine"]]
    elif image["engine"] == "slurm" and pyxis.is_file_image(name):
        engines = ["pyxis"]
    else:
        engines = ["apptainer"] if only_apptainer else _ORDERS[image["engine"]]
    problems = []
    for engine in sorted(engines, key=lambda engine: engine != image.get("prefer")):
        if not isinstance(found := _find(engine), str):
            return found
        problems.append(found)
    raise NodeError(
        f"`image: {name}` needs a container engine, but {'; '.join(problems)}. "
        "Install one, or run without the image: `image=null`"
    )


def available() -> tuple[list[str], list[str]]:
    """The engines that work, and what is wrong with those that are installed and do not."""
    found = [_find(engine) for engine in _ORDERS["slurm"] if engine == "pyxis" or _program(engine)]
    working = {one[0].__name__ for one in found if not isinstance(one, str)}
    return sorted(working), [one for one in found[1:] if isinstance(one, str)]


def _find(engine: str) -> tuple[type[Container], str] | str:
    """The engine and its program, or why it cannot be used."""
    if engine == "pyxis":
        return (pyxis.Pyxis, srun) if (srun := pyxis.find()) else "`srun` has no Pyxis"
    if (program := _program(engine)) is None:
        return f"{engine} is not installed"
    if engine != "docker":
        return Podman if engine == "podman" else Apptainer, program
    if "podman" in programs.run([program, "--version"], seconds=_TIMEOUT).output:
        return Podman, program
    asked = programs.run([program, "version"], seconds=_TIMEOUT)
    return (Docker, program) if asked.ok else f"docker does not work ({asked.complaint})"


def _program(engine: str) -> str | None:
    return next(filter(None, map(which, _PROGRAMS[engine])), None)


def gpus_for(root: Root, leased: list[int] | None) -> Gpus | None:
    """The GPUs to pass into a container. `leased` is None where another scheduler has chosen them."""
    if leased == [] or (leased is None and not os.environ.get("CUDA_VISIBLE_DEVICES")):
        return None
    slices = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.startswith("MIG-")]
    if leased is None and slices:
        return Gpus([], slices)
    from farcast.runner.resources.gpus import detect

    found = [gpu for gpu in detect(root, fresh=leased is None)[0] if leased is None or gpu["index"] in leased]
    return Gpus(list(map(str, leased or ())), [gpu["uuid"] for gpu in found if gpu["uuid"]]) if found else None
