"""Hydra's sweep syntax: `a,b`, `choice`, `range`, `sort`, `shuffle`, `tag` and the casts. Values stay as typed."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal

from farcast.model.errors import InputError
from farcast.model.groups import Axis

MOST_TRIALS = 100_000

_CALL = re.compile(r"(choice|range|sort|shuffle|tag|int|float|str|bool|interval|glob)\s*\((.*)\)", re.DOTALL)
_TOKEN = re.compile(r"""\\.|(?:^|(?<=[,(\[{:=]))\s*(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|.""", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(?:[0-9][0-9_]{0,30}\.?[0-9_]{0,30}|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_DEEPEST = 20


def split_sweep(overrides: Sequence[str]) -> tuple[list[str], list[Axis]]:
    """Splits overrides into those that all trials share and those that vary. Of two for one key, the later counts."""
    shared: list[str] = []
    axes: dict[str, Axis] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        key = key.lstrip("+")
        try:
            values, varies = _values(text, 0) if equals else ([], False)
        except ValueError as error:
            raise InputError(f"cannot sweep `{override[:200]}`: {error}.") from None
        axes.pop(key, None)
        if varies:
            axes[key] = Axis((key,), tuple((value,) for value in values))
        else:
            shared.append(f"{key}={values[0]}" if equals else override)
    if (size := math.prod(len(axis.steps) for axis in axes.values())) > MOST_TRIALS:
        raise InputError(f"this sweep has {size:,} trials, and the most is {MOST_TRIALS:,}. Split it.")
    return shared, list(axes.values())


def _values(text: str, depth: int) -> tuple[list[str], bool]:
    """Returns the values, and whether the text is a sweep. `range(1)` is one, though it has only one value."""
    if depth > _DEEPEST:
        raise ValueError("its functions are nested too deeply")
    parts = _split(text)
    if len(parts) > 1:
        return _elements(parts, depth), True
    if call := _CALL.fullmatch(parts[0]):
        values, varies = _call(call[1], _split(call[2]) if call[2].strip() else [], depth + 1)
        if not values:
            raise ValueError(f"`{call[0]}` has no values")
        return values, varies
    return [_literal(parts[0])], False


def _elements(parts: list[str], depth: int) -> list[str]:
    found = [_values(part, depth + 1) for part in parts]
    if "" in parts:
        raise ValueError("it has an empty value. Remove a comma, or write `''`")
    if any(varies for _, varies in found):
        raise ValueError("one of its values is a sweep itself. List them all")
    return [values[0] for values, _ in found]


def _call(name: str, arguments: list[str], depth: int) -> tuple[list[str], bool]:
    if name == "interval":
        raise ValueError("an interval needs a sampler. Use `range`, or the Hydra launcher with the Optuna sweeper")
    if name == "glob":
        raise ValueError("`glob` is for Hydra's config groups. List the values")
    if name == "choice":
        return _elements(arguments, depth), True
    if name == "range":
        return _range(arguments), True
    rest, reverse = [], False
    for word in arguments:
        if name == "sort" and (option := re.fullmatch(r"reverse\s*=\s*(.*)", word)):
            reverse |= _cast("bool", option[1]) == "true"
        else:
            rest.append(re.sub(r"^(sweep|value)\s*=\s*", "", word))
    if not rest:
        return [], True
    values, varies = _values(rest[-1] if name == "tag" else ",".join(rest), depth)
    if name == "shuffle":
        import random

        random.shuffle(values)
    elif name == "sort":
        key: Callable[[str], Decimal | str] = _number if all(map(_NUMBER.fullmatch, values)) else str
        values.sort(key=key, reverse=reverse)
    elif name != "tag":
        values = [_cast(name, value) for value in values]
    return values, varies


def _range(arguments: list[str]) -> list[str]:
    named = dict(re.split(r"\s*=\s*", word, maxsplit=1) for word in arguments if "=" in word)
    plain = [word for word in arguments if "=" not in word]
    order = ["stop"] if len(plain) == 1 and "stop" not in named else ["start", "stop", "step"]
    given = dict(zip(order, plain, strict=False)) | named
    if len(given) != len(arguments) or not {"stop"} <= given.keys() <= {"start", "stop", "step"}:
        raise ValueError("write `range(stop)`, `range(start,stop)` or `range(start,stop,step)`")
    start, stop, step = (_number(given.get(key, usual)) for key, usual in (("start", "0"), ("stop", ""), ("step", "1")))
    if not step:
        raise ValueError("its step is 0")
    if (count := math.ceil((stop - start) / step)) > MOST_TRIALS:
        raise ValueError(f"it has {count:,} values, and the most is {MOST_TRIALS:,}")
    if any(re.search("[.eE]", text) for text in given.values()):
        return [repr(float(start + index * step)) for index in range(count)]
    return list(map(str, range(int(start), int(stop), int(step))))


def _cast(name: str, text: str) -> str:
    if name == "str":
        return text
    if name == "bool" and text.lower() in ("true", "false"):
        return text.lower()
    number = _number(text)
    return {"int": str(int(number)), "float": repr(float(number)), "bool": str(bool(number)).lower()}[name]


def _number(text: str) -> Decimal:
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"`{text}` is not a number")
    return Decimal(text.replace("_", ""))


def _split(text: str) -> list[str]:
    """Splits at the commas outside brackets and quotes."""
    parts: list[list[str]] = [[]]
    open_: list[str] = []
    for token in _TOKEN.findall(text):
        if token == "," and not open_:
            parts.append([])
            continue
        if token in _CLOSERS:
            open_.append(_CLOSERS[token])
        elif token in _CLOSERS.values() and (not open_ or open_.pop() != token):
            raise ValueError(f"its `{token}` closes nothing. Put the value in quotes")
        parts[-1].append(token)
    if open_:
        raise ValueError(f"it lacks a `{open_[-1]}`")
    return ["".join(part).strip() for part in parts]


def _literal(text: str) -> str:
    if len(text) > 1 and text[0] in "'\"" and _TOKEN.findall(text) == [text]:
        # As in Hydra, backslashes escape only before a quote, the closing one included.
        return re.sub(rf"(\\+)(?={text[0]})", lambda found: found[1][: len(found[1]) // 2], text[1:])[:-1]
    return text if text.startswith(("[", "{")) else re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", text)


def sweep_overrides(values: Mapping[str, Sequence[str]]) -> list[str]:
    """Turns a step's `sweep` into overrides. A lone value may use sweep syntax; the items of a list are literal."""
    return [f"{key}={own[0] if len(own) == 1 else ','.join(map(_quoted, own))}" for key, own in values.items()]


def _quoted(value: str) -> str:
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + (found[2] and "\\'"), value) + "'"
