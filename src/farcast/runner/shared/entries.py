"""The positions of the fields in an `answers.OutputEntry`, which is stored and sent as a list."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Final

NUMBER: Final = 0
NAME: Final = 1
MODE: Final = 2
SIZE: Final = 3
MTIME: Final = 4
TARGET: Final = 5
DIGEST: Final = 6
