"""Renders the Jinja templates of a Ray suite in a sandbox that also bounds their time and size."""

import functools
import os
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_OUTPUT = 2**20
_MAX_TEMPLATE = 100_000
_MAX_STEPS = 10_000
_FILTERS = {"default", "d", "lower", "upper", "trim", "int", "float", "string", "length", "first", "last"}
_METHODS = {"get", "lower", "upper", "strip", "split", "startswith", "endswith"}
_ALLOWED = (
    *(nodes.Output, nodes.If, nodes.For, nodes.Literal, nodes.Name, nodes.Getitem, nodes.Getattr, nodes.Slice),
    *(nodes.Filter, nodes.Test, nodes.Call, nodes.Keyword, nodes.CondExpr, nodes.Compare, nodes.Operand),
    *(nodes.And, nodes.Or, nodes.Not, nodes.Neg, nodes.Add, nodes.Sub, nodes.FloorDiv, nodes.Concat),
)


class RenderError(Exception):
    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_callable(self, obj: Any) -> bool:
        if isinstance(obj, _Range):
            return True
        return isinstance(getattr(obj, "__self__", None), str | dict) and obj.__name__ in _METHODS


class _Range:
    """`range`, with one budget for all the loops of a template."""

    def __init__(self) -> None:
        self._left = _MAX_STEPS

    def __call__(self, *bounds: int) -> range:
        self._left -= len(steps := range(*bounds)) + 1
        if self._left < 0:
            raise SecurityError(f"its loops take more than {_MAX_STEPS:,} steps")
        return steps


@functools.cache
def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(keep_trailing_newline=True, optimized=False)
    sandbox.globals.clear()
    return sandbox


def render(text: str) -> str:
    """Renders a template, whose `env` is this process's environment. Raises RenderError."""
    if len(text) > _MAX_TEMPLATE:
        raise RenderError("it is too long for a template")
    try:
        template = _sandbox().parse(text)
        for node in template.find_all(nodes.Node):
            if construct := _refused(node):
                raise RenderError(f"a template may not use {construct}", node.lineno)
        parts, size = [], 0
        for part in _sandbox().from_string(template).generate(env=dict(os.environ), range=_Range()):
            parts.append(part)
            if (size := size + len(part)) > _MAX_OUTPUT:
                raise RenderError("its result is too large")
    except TemplateSyntaxError as error:
        raise RenderError(error.message or "it is not valid Jinja", error.lineno) from None
    except (RecursionError, SyntaxError, MemoryError):
        raise RenderError("it is nested too deep") from None
    except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
        raise RenderError(str(error)) from None
    return "".join(parts)


def _refused(node: nodes.Node) -> str | None:
    if not isinstance(node, _ALLOWED):
        return f"`{type(node).__name__.lower()}`"
    if isinstance(node, nodes.Filter) and node.name not in _FILTERS:
        return f"the filter `{node.name}`"
    if isinstance(node, nodes.Getattr) and node.attr.startswith("_"):
        return f"the attribute `{node.attr}`"
    if isinstance(node, nodes.For):
        called = node.iter.node if isinstance(node.iter, nodes.Call) else None
        if node.recursive or not isinstance(called, nodes.Name) or called.name != "range":
            return "a loop over anything but `range(...)`"
    return None
