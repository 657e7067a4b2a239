"""Imports PyYAML without compiling the patterns that Farcast, which reads only its events, has no use for.

One of them covers all of Unicode, and together they take a twentieth of a warm launch. Each is compiled when it is
first used instead, so PyYAML stays whole for the rest of the process.
"""

import functools
import re
import sys
from typing import Any

__all__ = ["yaml"]

_compile = re.compile


class _Deferred:
    def __init__(self, *arguments: Any) -> None:
        self._compiled = functools.partial(_compile, *arguments)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` and `pickle` look for their methods before there is a state.
            raise AttributeError(name)
        return getattr(self._compiled(), name)


def _compile_unless_yaml(pattern: Any, flags: int = 0) -> Any:
    is_unused = sys._getframe(1).f_globals.get("__name__") in ("yaml.reader", "yaml.resolver", "yaml.constructor")
    return (_Deferred if is_unused else _compile)(pattern, flags)


re.compile = _compile_unless_yaml
try:
    import yaml
finally:
    re.compile = _compile
