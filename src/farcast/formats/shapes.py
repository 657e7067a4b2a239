"""Takes the model's annotations apart, for the decoder and the JSON Schema."""

import functools
import types
import typing
from typing import Annotated, Any, NamedTuple

import msgspec


class Shape(NamedTuple):
    kind: Any
    """`str`, `int`, `float`, `bool`, `tuple`, `dict`, `Literal`, `Any` or a struct class."""
    arguments: tuple[Any, ...]
    optional: bool
    rules: dict[str, Any]
    """The constraints, description and extras of each `Meta` in the annotation."""


class Field(NamedTuple):
    attribute: str
    annotation: Any
    default: Any

    @property
    def required(self) -> bool:
        return self.default is msgspec.NODEFAULT


_shapes: dict[int, tuple[Any, Shape]] = {}


def shape_of(annotation: Any) -> Shape:
    # By identity, because hashing a nested annotation costs as much as taking it apart. The entry keeps it alive.
    if id(annotation) not in _shapes:
        _shapes[id(annotation)] = (annotation, _unwrap(annotation))
    return _shapes[id(annotation)][1]


def _unwrap(annotation: Any) -> Shape:
    optional = False
    rules: dict[str, Any] = {}
    while True:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is Annotated:
            annotation = arguments[0]
            for meta in arguments[1:]:
                given = {name: getattr(meta, name) for name in ("gt", "ge", "le", "pattern", "description")}
                rules |= {name: value for name, value in given.items() if value is not None} | (meta.extra or {})
        elif origin in (typing.Union, types.UnionType):
            (annotation,) = (argument for argument in arguments if argument is not type(None))
            optional = True
        else:
            return Shape(origin or annotation, arguments, optional, rules)


def is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


@functools.cache
def fields_of(struct: type[msgspec.Struct]) -> dict[str, Field]:
    """A struct's fields by their keys in the file. `msgspec.structs.fields` would slow down start-up."""
    annotations: dict[str, Any] = {}
    for ancestor in reversed(struct.__mro__):
        annotations |= getattr(ancestor, "__annotations__", {})
    names = struct.__struct_fields__
    defaults = (msgspec.NODEFAULT,) * (len(names) - len(struct.__struct_defaults__)) + struct.__struct_defaults__
    return {
        key: Field(name, annotations[name], default.factory() if hasattr(default, "factory") else default)
        for name, key, default in zip(names, struct.__struct_encode_fields__, defaults, strict=True)
    }
