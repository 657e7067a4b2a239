"""Pickles calls, and packs them for the nodes. A large argument is one file, however many calls have it."""

import base64
import contextlib
import hashlib
import json
import os
import pathlib
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle

from farcast.api import launchers
from farcast.api.executor import worker

_LARGE = 2**12

Call = list[str]
"""The function, the names of its keyword arguments, and the arguments, each as `worker` reads it."""


class Pickles:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="farcast-")
        self._thread = threading.local()

    def close(self) -> None:
        self._folder.cleanup()

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """Meanwhile, this thread pickles a large object only once."""
        self._thread.known = {}
        try:
            yield
        finally:
            del self._thread.known

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        return [self._part(function), self._part(list(kwargs)), *map(self._part, (*args, *kwargs.values()))]

    @contextlib.contextmanager
    def bundle(self, calls: Sequence[Call], request: Mapping[str, object]) -> Iterator[str]:
        """Provides the folder that a sweep of these calls takes along."""
        with tempfile.TemporaryDirectory(dir=self._folder.name) as folder:
            launchers.add_worker(folder, worker.__file__)
            without = shutil.ignore_patterns("__pycache__")
            shutil.copytree(os.path.dirname(cloudpickle.__file__), os.path.join(folder, "cloudpickle"), ignore=without)
            os.mkdir(os.path.join(folder, "pickles"))
            for name in {part[1:] for call in calls for part in call if part.startswith("@")}:
                os.link(os.path.join(self._folder.name, name), os.path.join(folder, "pickles", name))
            text = json.dumps({**request, "python": sys.version_info[:2], "calls": calls})
            pathlib.Path(folder, "calls.json").write_text(text)
            yield folder

    def _part(self, value: object) -> str:
        known: dict[int, tuple[object, str]] = getattr(self._thread, "known", {})
        if id(value) in known:
            return known[id(value)][1]
        data = cloudpickle.dumps(value)
        if len(data) < _LARGE:
            return base64.b64encode(data).decode()
        name = hashlib.sha256(data).hexdigest()
        if not os.path.exists(path := os.path.join(self._folder.name, name)):
            pathlib.Path(unfinished := f"{path}.{threading.get_ident()}").write_bytes(data)
            os.replace(unfinished, path)
        known[id(value)] = value, f"@{name}"  # It keeps the value, so that no other gets its id.
        return f"@{name}"
