"""Runs an application's jobs on a node, which needs Hydra and any Python from 3.8, but no Farcast.

It travels with `request.json` and a file for each job's configuration. It starts the application as its user did, and
takes over where Hydra would begin the sweep, so no code has to be pickled.
"""

from __future__ import annotations

import base64
import contextlib
import io
import json
import os
import pickle
import re
import runpy
import shutil
import sys
import tarfile
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

RESULT = "result.json"
FILES = "files"
_PROTOCOL = 4
_END = "[end of a job of Farcast's]"
_BARE_END = re.compile(rf"(?m)^(\x1b\[[\d;]*m)*\([^)]*\)(\x1b\[[\d;]*m)* {re.escape(_END)}\n?")
"""The mark on a line of its own, after the name that Ray puts before each line."""
_LAST_LINES = 10
"""Seconds to wait for the tasks' output. A Ray without its log monitor never sends it."""


def main() -> None:
    bundle = os.path.dirname(os.path.abspath(__file__))
    with open(os.path.join(bundle, "request.json")) as file:
        request = {**json.load(file), "bundle": bundle}
    if request["ray"]:
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # Ray would drop the lines of jobs that differ only in numbers.
    _start(request, lambda function: _serve(request, function))


def _start(request: dict[str, Any], serve: Callable[[Callable[..., Any]], NoReturn]) -> NoReturn:
    """Starts the application, and calls `serve` with its function in place of the sweep."""
    os.chdir(request["cwd"])
    sys.path[:1] = [os.path.abspath(os.path.expanduser(path)) for path in request["path"]]
    try:
        from hydra._internal.hydra import Hydra
        from hydra.types import RunMode
    except ImportError:
        _fail(
            f"{sys.executable} has no Hydra. Name it in `hydra.launcher.dependencies`, or set `hydra.launcher.python`"
        )

    def take_over(self: Hydra, config_name: object, task_function: Callable[..., Any], **_: object) -> NoReturn:
        serve(task_function)

    if request["script"] is None and request["module"] is None:
        serve(_pickled_function(request))
    Hydra.get_mode = lambda *_, **__: RunMode.MULTIRUN  # type: ignore[method-assign]
    Hydra.multirun = take_over  # type: ignore[method-assign, assignment]
    script = request["script"] and (shutil.which(request["script"]) if request["installed"] else request["script"])
    if not request["module"] and not (script and os.path.exists(script)):
        _fail(
            f"{request['script']} is not on this node. Check that git does not ignore it, or that `setup` installs it"
        )
    sys.argv = [script or "", *request["arguments"]]
    if request["module"]:
        runpy.run_module(request["module"], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    _fail("the application ended without calling its `hydra.main` function")


def _fail(message: str) -> NoReturn:
    sys.exit(f"farcast: {message}.")


def _load(request: dict[str, Any], name: str) -> Any:
    with open(os.path.join(request["bundle"], name), "rb") as file:
        return pickle.loads(zlib.decompress(file.read()))


def _pickled_function(request: dict[str, Any]) -> Callable[..., Any]:
    from hydra.core.singleton import Singleton
    from hydra.core.utils import setup_globals

    if request["python"] != list(sys.version_info[:2]):
        _fail("this application was not started as a script, so it needs the client's version of Python here")
    function, state = _load(request, "function")
    Singleton.set_state(state)
    setup_globals()
    return function  # type: ignore[no-any-return]


def _serve(request: dict[str, Any], function: Callable[..., Any]) -> NoReturn:
    if request["ray"]:
        _drive_ray(request, function)
    for number in runpy.run_path(os.path.join(request["bundle"], "resident.py"))["each_trial"]():
        own = os.environ["FARCAST_OUTPUT_DIR"]
        result = _run(function, _load(request, str(number)), None if request["in_place"] else os.path.join(own, FILES))
        if os.environ["FARCAST_NODE_RANK"] == "0":
            _write_result(own, result)
        if result["traceback"]:
            sys.exit(1)
    sys.exit(0)


def _run(function: Callable[..., Any], config: Any, sweep_folder: str | None) -> dict[str, Any]:
    """Runs one job. Without `sweep_folder`, its files go where its configuration says."""
    from hydra._internal.callbacks import Callbacks
    from hydra.core.global_hydra import GlobalHydra
    from hydra.core.utils import JobStatus, run_job
    from hydra.types import HydraContext

    if sweep_folder is not None:
        config.hydra.sweep.dir, config.hydra.runtime.cwd = sweep_folder, os.getcwd()
    loader: Any = GlobalHydra.instance().config_loader() if GlobalHydra.instance().is_initialized() else None
    context = HydraContext(config_loader=loader, callbacks=Callbacks(config))
    done = run_job(function, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
    value, trace, folder = done._return_value, None, config.hydra.runtime.output_dir
    if done.status != JobStatus.COMPLETED:
        trace = "".join(traceback.format_exception(type(value), value, value.__traceback__.tb_next))
        sys.stderr.write(trace)
    return {
        **_encoded(value),
        "traceback": trace,
        "subdir": os.path.relpath(folder, sweep_folder or config.hydra.sweep.dir),
        "entered": os.path.abspath(done.working_dir or "") == folder,
    }


def _encoded(value: object) -> dict[str, Any]:
    """Encodes a return value. One that is not plain data is pickled, with a plain form in case unpickling fails."""
    plain, pickled = _plain(value, 0), None
    if not _is_plain(value):
        for module in ("pickle", "cloudpickle"):
            with contextlib.suppress(Exception):
                pickled = pickled or base64.b64encode(__import__(module).dumps(value, _PROTOCOL)).decode()
    return {"plain": plain, "exact": _is_plain(value), "pickled": pickled}


def _is_plain(value: object, depth: int = 0) -> bool:
    if type(value) is dict and depth < 20:
        return all(type(key) is str and _is_plain(one, depth + 1) for key, one in value.items())
    if type(value) is list and depth < 20:
        return all(_is_plain(one, depth + 1) for one in value)
    return type(value) in (type(None), bool, int, float, str)


def _plain(value: Any, depth: int) -> object:
    if isinstance(value, dict) and depth < 20:
        return {str(key): _plain(one, depth + 1) for key, one in value.items()}
    if isinstance(value, (list, tuple)) and depth < 20:
        return [_plain(one, depth + 1) for one in value]
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    with contextlib.suppress(Exception):
        return float(value.item())  # A number of NumPy's or PyTorch's.
    return repr(value)


def _write_result(folder: str, result: dict[str, Any]) -> None:
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, RESULT), "w") as file:
        json.dump(result, file)
    value, metrics = result["plain"], os.path.join(folder, "metrics.json")
    if isinstance(value, (dict, int, float)) and not os.path.exists(metrics):
        with open(metrics, "w") as file:
            json.dump(value if isinstance(value, dict) else {"return_value": value}, file)


def _drive_ray(request: dict[str, Any], function: Callable[..., Any]) -> NoReturn:
    import ray
    from hydra.core.singleton import Singleton

    ray.init(**request["ray"]["init"])
    options, outputs = request["ray"]["remote"], os.environ["FARCAST_OUTPUT_DIR"]
    task: Any = ray.remote(**options)(_ray_task) if options else ray.remote(_ray_task)
    try:
        shared = ray.put((function, Singleton.get_state()))
    except Exception:  # Pickling may raise anything. Each task then starts the application for itself.
        shared = ray.put(request)
    streams = (
        [_Forwarded("stdout"), _Forwarded("stderr")] if request["ray"]["init"].get("log_to_driver") is not False else []
    )
    returned = 0
    folder = None if request["in_place"] else os.path.abspath(request["ray"]["folder"])
    waiting = {task.remote(shared, _load(request, str(n)), folder, outputs): n for n in range(request["count"])}
    while waiting:
        (ready,), _ = ray.wait(list(waiting))
        try:
            result, archive = ray.get(ready)
            returned += 1
        except Exception as error:
            result, archive = {**_encoded(RuntimeError(str(error))), "traceback": str(error), "subdir": None}, None
        if archive and folder:
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extraction_filter = lambda member, _: member  # The job's own files, links and all.
                files.extractall(folder)
        _write_result(os.path.join(outputs, str(waiting.pop(ready))), result)
    deadline = time.monotonic() + _LAST_LINES
    while any(stream.ends < returned for stream in streams) and time.monotonic() < deadline:
        time.sleep(0.02)
    ray.shutdown()
    sys.exit(0)


class _Forwarded:
    """Stands in for a stream to which Ray forwards the tasks' output, which it does some time after their results.

    It takes out and counts the mark with which each task ends its output.
    """

    def __init__(self, name: str) -> None:
        self.ends = 0
        self._stream = getattr(sys, name)
        self._drops_line_end = False
        setattr(sys, name, self)

    def write(self, text: str) -> int:
        shown = "" if self._drops_line_end and text == "\n" else _BARE_END.sub("", text).replace(_END, "")
        self._drops_line_end = text.endswith(_END) and not shown
        self._stream.write(shown)
        self.ends += text.count(_END)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Done(BaseException):
    """Carries a job's result out of the application."""


def _ray_task(shared: Any, config: Any, folder: str | None, drivers: str) -> tuple[dict[str, Any], bytes | None]:
    """`shared` is the function with Hydra's state, or the request if those cannot be pickled."""
    from hydra.core.singleton import Singleton
    from hydra.core.utils import setup_globals

    def serve(function: Callable[..., Any]) -> NoReturn:
        raise _Done(*_run_for_driver(function, config, folder, drivers))

    try:
        if isinstance(shared, dict):
            os.chdir(os.environ.get("FARCAST_WORKSPACE", "."))
            _start(shared, serve)
        Singleton.set_state(shared[1])
        setup_globals()
        serve(shared[0])
    except _Done as done:
        for stream in (sys.stdout, sys.stderr):
            print(_END, file=stream, flush=True)
        return done.args[0], done.args[1]


def _run_for_driver(
    function: Callable[..., Any], config: Any, folder: str | None, drivers: str
) -> tuple[dict[str, Any], bytes | None]:
    """Runs one job as a Ray task. On another node than the driver's, its files are returned as a tar archive."""
    if folder is None or os.environ.get("FARCAST_OUTPUT_DIR") == drivers:
        return _run(function, config, folder), None
    with tempfile.TemporaryDirectory(dir=".") as own, io.BytesIO() as archive:
        result = _run(function, config, os.path.abspath(own))
        with tarfile.open(fileobj=archive, mode="w") as files:
            for name in os.listdir(own):
                files.add(os.path.join(own, name), name)
        return result, archive.getvalue()


if __name__ == "__main__":
    main()
