"""Reads the small JSON files beside the database. Each names its version in `format`."""

from typing import TypeVar

import msgspec

from farcast.model.errors import InputError
from farcast.runner.shared.files import read_file

Document = TypeVar("Document")


class _Version(msgspec.Struct):
    format: int = 1


def read_document(path: str, kind: type[Document], newest: int, remedy: str) -> Document | None:
    """Returns None if there is no such file. `remedy` says what to do about a damaged one."""
    if (data := read_file(path)) is None:
        return None
    try:
        # The version comes first, as a newer file need not have this shape.
        if msgspec.json.decode(data, type=_Version).format > newest:
            raise InputError(f"{path} was written by a newer Farcast. Upgrade this one.")
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}). {remedy}") from None
