"""Keeps released keyword arguments working after the parameters were renamed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

RELEASED_KEYWORDS = {"surroundings": "context", "wish": "request", "seats": "placements"}


def accepts_released_keywords(function: Function) -> Function:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{RELEASED_KEYWORDS.get(name, name): value for name, value in keywords.items()})

    return cast(Function, call)
