"""Resolves `${...}` with OmegaConf's own grammar.

The look-ups are done here and not by an OmegaConf config, so that values keep their text and their places, the result
has a limit, and no resolver that the running program has registered, such as `eval`, can be reached from a file.
"""

import math
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from farcast.formats.hydra.missing import MISSING
from farcast.formats.source import Source
from farcast.formats.tree import Node

_MAX_EXPRESSIONS = 1000
_MAX_EXPRESSION = 10_000
_MAX_RESULT = 200_000
_UNSET: Any = object()

Path = tuple[str, ...]


class _UnresolvedError(Exception):
    pass


def interpolate(root: Node, source: Source, path: Path = ()) -> Node:
    """Resolves the part of `root` at `path`. Without a path, Hydra's own `hydra` section is left out."""
    node = root if path else root.without("hydra")
    for key in path:
        node = node.get(key) or Node({})
    return _Resolver(root, source).resolved(node, path)


class _Resolver:
    def __init__(self, root: Node, source: Source) -> None:
        self._root = root
        self._source = source
        self._done: dict[Path, Node] = {}
        self._resolving: list[Path] = []
        self._expressions = 0
        self._copied = 0

    def resolved(self, node: Node, path: Path) -> Node:
        if path in self._done:
            return self._done[path]
        if path in self._resolving or len(self._resolving) > 150:
            raise _UnresolvedError("it refers to itself, or through too many other values")
        self._resolving.append(path)
        try:
            result = self._done[path] = self._resolve(node, path)
        finally:
            self._resolving.pop()
        return result

    def _resolve(self, node: Node, path: Path) -> Node:
        if isinstance(node.value, dict):
            result = node.holding({key: self.resolved(item, (*path, key)) for key, item in node.value.items()})
        elif isinstance(node.value, list):
            result = node.holding([self.resolved(item, (*path, str(at))) for at, item in enumerate(node.value)])
        else:
            return self._scalar(node, node.value, path) if "${" in node.value else node
        result.typed = node.typed
        return result

    def _scalar(self, node: Node, text: str, path: Path) -> Node:
        from omegaconf.errors import OmegaConfBaseException
        from omegaconf.grammar_parser import parse
        from omegaconf.grammar_visitor import GrammarVisitor

        try:
            self._expressions += text.count("${")
            if self._expressions > _MAX_EXPRESSIONS or len(text) > _MAX_EXPRESSION:
                raise _UnresolvedError("this file has too many interpolations, or too long a one")
            look_up: Any = lambda key, _: self._look_up(str(getattr(key, "raw", key)), path)  # noqa: E731
            call: Any = lambda name, args, args_str: self._call(name, args, args_str, path)  # noqa: E731
            value = GrammarVisitor(look_up, call, None).visit(parse(text))
        except (_UnresolvedError, OmegaConfBaseException, RecursionError) as error:
            reason = "it is nested too deep" if isinstance(error, RecursionError) else str(error).partition("\n")[0]
            advice = "Fix it, or write `\\${` where the shell should get `${`."
            self._source.error(node.named(".".join(path)), f"cannot be resolved: {reason}. {advice}")
            return Node("", node.line, node.column, plain=True)
        result = node.beside(value.node.value if isinstance(value, _Value) else "" if value is None else str(value))
        result.plain = value.node.plain if isinstance(value, _Value) else value is None
        return result

    def _look_up(self, key: str, path: Path, default: Any = _UNSET) -> Any:
        up = len(key) - len(key.lstrip("."))
        steps = (*(path[:-up] if up else ()), *filter(None, re.split(r"[.\[\]]", key)))
        node = self._root
        for depth, step in enumerate(steps):
            if isinstance(node.value, str):
                node = self.resolved(node, steps[:depth])
            children = dict(enumerate(node.value)) if isinstance(node.value, list) else node.value
            found = {str(name): child for name, child in children.items()} if isinstance(children, dict) else {}
            if step not in found or (found[step].value == MISSING and default is not _UNSET):
                if default is _UNSET:
                    raise _UnresolvedError(f"there is no key `{key}`")
                return default
            node = found[step]
        value = _Value(self.resolved(node, steps))
        self._copied += len(str(value)) + 1
        if self._copied > _MAX_RESULT:
            raise _UnresolvedError("the interpolations of this file grow too large")
        return value

    def _call(self, name: str, arguments: tuple[Any, ...], texts: tuple[str, ...], path: Path) -> Any:
        # A default such as `007` keeps its text.
        given = [text if type(value) in (int, float, bool) else value for value, text in zip(arguments, texts)]  # noqa: B905
        if name == "oc.select" and 1 <= len(given) <= 2:
            return self._look_up(str(given[0]), path, *given[1:] or [None])
        if name not in _RESOLVERS:
            raise _UnresolvedError(f"Farcast has no resolver `{name}`; it has oc.select, {', '.join(_RESOLVERS)}")
        try:
            return _RESOLVERS[name](*(value if value is None else str(value) for value in given))
        except (TypeError, ValueError, ArithmeticError, KeyError):
            raise _UnresolvedError(f"`{name}` cannot take these arguments") from None


class _Value:
    """Carries a node through OmegaConf's visitor, which turns it into text only inside a longer string."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __str__(self) -> str:
        return (
            self.node.value if isinstance(self.node.value, str) and not self.node.is_null else str(self.node.to_data())
        )


def _environment(name: str, default: str | None = _UNSET) -> str | None:
    if name not in os.environ and default is _UNSET:
        raise _UnresolvedError(f"the environment variable `{name}` is not set")
    return os.environ.get(name, default)


def _installed_version(package: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("hydra-core" if package == "hydra" else package)
    except PackageNotFoundError:
        return "*"


def _product(left: str, right: str) -> float:
    product = float(left) * float(right)
    return int(product) if product.is_integer() else product


_RESOLVERS: dict[str, Callable[..., Any]] = {
    "oc.env": _environment,
    "oc.decode": lambda text: _Value(Node(text or "", plain=True)),
    "now": lambda pattern: time.strftime(pattern)[:1000],
    "hydra": lambda key: {"runtime.cwd": os.getcwd(), "run.dir": ".", "runtime.output_dir": os.getcwd()}[key],
    "python_version": lambda level="minor": ".".join(
        map(str, sys.version_info[: {"major": 1, "minor": 2, "micro": 3}[level]])
    ),
    "ray_pkg_version": _installed_version,
    "multiply": _product,
    "divide_ceil": lambda left, right: math.ceil(float(left) / float(right)),
    "divide_floor": lambda left, right: math.floor(float(left) / float(right)),
}
