"""What travels to the nodes beside the application: the worker, its request, and each job's configuration."""

import inspect
import json
import os
import pathlib
import pickle
import sys
import zlib
from collections.abc import Sequence
from typing import Any

from hydra.core.singleton import Singleton
from hydra.types import TaskFunction
from msgspec import Struct
from omegaconf import DictConfig, OmegaConf, open_dict

from farcast.api.launchers import add_worker
from farcast.model.errors import InputError

PLACE = ".farcast-hydra"
"""The bundle's folder in the workspace."""

_PROTOCOL = 4
_HOST_PROGRAMS = ("_pytest.", "IPython.", "unittest.")
"""Programs that run an application among other things, and must not be started again for it."""


class Application(Struct, frozen=True, kw_only=True):
    """How the application was started. With neither `script` nor `module`, a node cannot start it again."""

    script: str | None = None
    module: str | None = None


def this_application() -> Application:
    callers, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        callers.append(frame.f_globals.get("__name__") or "")
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", "")
    if (
        "hydra.main" not in callers
        or not os.path.isfile(script)
        or any(name.startswith(_HOST_PROGRAMS) for name in callers)
    ):
        return Application()
    return Application(module=main.__spec__.name) if main.__spec__ else Application(script=os.path.realpath(script))


def write(
    folder: str,
    application: Application,
    function: TaskFunction,
    configs: Sequence[DictConfig],
    request: dict[str, Any],
) -> None:
    add_worker(folder, os.path.join(os.path.dirname(__file__), "_worker.py"))
    by_value = not (application.script or application.module)
    try:
        parts = {str(number): _pickled(_portable(config), by_value=by_value) for number, config in enumerate(configs)}
        if by_value:
            parts["function"] = _pickled((function, Singleton.get_state()), by_value=True)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"cannot send the application: {error}. Define its classes at the top of a module.") from None
    for name, data in parts.items():
        pathlib.Path(folder, name).write_bytes(zlib.compress(data, 1))
    facts = {"module": application.module, "arguments": sys.argv[1:], "python": sys.version_info[:2]}
    pathlib.Path(folder, "request.json").write_text(json.dumps(request | facts | {"count": len(configs)}))


def _portable(config: DictConfig) -> DictConfig:
    """Strips the types of the sweeper's plugin from a configuration, because the nodes need not have that plugin."""
    if not str(config.hydra.sweeper.get("_target_")).startswith("hydra._internal."):
        plain = OmegaConf.to_container(config.hydra.sweeper, enum_to_str=True)
        with open_dict(config.hydra):
            del config.hydra["sweeper"]
            config.hydra.sweeper = plain
    return config


def _pickled(value: object, *, by_value: bool) -> bytes:
    if by_value:
        import cloudpickle

        return bytes(cloudpickle.dumps(value, _PROTOCOL))
    data = pickle.dumps(value, _PROTOCOL)
    if b"pathlib._local" in data:  # Only Python 3.13 has it. The older protocol names a module in plain text.
        return pickle.dumps(value, 3).replace(b"cpathlib._local\n", b"cpathlib\n")
    return data
