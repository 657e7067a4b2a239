"""Reads and searches a journal's text from any place in it, at a cost that does not depend on its length.

A place is a frame's offset and a count of that frame's bytes. Stdout and stderr come together, as on a terminal.
"""

from __future__ import annotations

import json
import os
import re

from farcast.runner.protocol import journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any, Tuple

    from farcast.runner.protocol.answers import Excerpt

    Place = Tuple[int, int]

_SEARCHED_AT_ONCE = 2**26
_STEP = 2**20
_AROUND_A_MATCH = 300
_UNSEEN = bytes([*range(9), 11, 12, *range(14, 32), 127])
_CONTROL = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n\r]*(?:\x07|\x1b\\)?|[ -/]*[0-~]?)|[%s]" % _UNSEEN)
"""What a terminal does not show, such as the codes of colours. None of it spans two lines."""


def answer(
    path: str, action: str, place: Place | None, limit: int, word: str = "", trial: Sequence[int] | None = None
) -> tuple[Any, bytes]:
    """`action` is `before`, `after`, `search` or `trial`. The answer has `invalid` if there is no such place.

    `trial` is a trial's number and the offset at which it begins. The text is then that trial's alone.
    """
    only, first = trial or (None, 0)
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return {"start": (0, 0), "end": (0, 0), "more": False, "ended": False, "matches": [], "absent": True}, b""
    try:
        # Read first: a journal that is complete now has no text that the excerpt could miss.
        ended = journal.is_complete(descriptor)
        if place is not None and not _is_place(descriptor, place):
            return {"invalid": True}, b""
        if action == "search":
            return _search(descriptor, place or (first, 0), word.encode(errors="replace").lower(), limit, only), b""
        if action == "trial":
            return _find_trial(descriptor, (place or (0, 0))[0], int(word)), b""
        if action == "after":
            text, more = _after(descriptor, max(place or (0, 0), (first, 0)), limit, only)
            ended = ended or text.ends_trial
            size = len(text.data) if ended and not more else _whole_letters(text.data)
            return {"start": text.start, "end": text.place(size), "more": more, "ended": ended}, text.data[:size]
        end = place or (journal.whole_length(descriptor) if only is None else first, 0)
        more = place is None and only is not None
        while more:
            text, more = _after(descriptor, end, _STEP, only)
            end, ended = text.place(len(text.data)), ended or text.ends_trial
        text, more = _before(descriptor, end, limit, first)
        cut = text.data.find(b"\n", 0, -1) + 1 if more else 0
        size = len(text.data) if ended or place else _whole_letters(text.data)
        return {"start": text.place(cut), "end": text.place(size), "more": more, "ended": ended}, text.data[cut:size]
    finally:
        os.close(descriptor)


class _Text:
    def __init__(
        self, pieces: list[tuple[int, int, bytes]], start: Place, end: Place, *, ends_trial: bool = False
    ) -> None:
        """A piece is a place and the bytes from there on."""
        self.data = b"".join([piece[2] for piece in pieces])
        self.start = start
        self.ends_trial = ends_trial
        self._pieces = pieces
        self._end = end

    def place(self, index: int) -> Place:
        for offset, skip, data in self._pieces:
            if index < len(data):
                return offset, skip + index
            index -= len(data)
        return self._end


def _is_place(descriptor: int, place: Place) -> bool:
    offset, skip = place
    if offset and (offset > os.fstat(descriptor).st_size or not journal.frame_before(descriptor, offset)):
        return False
    return not skip or skip < len(next(journal.frames(journal.read_frames(descriptor, offset)), (0, b""))[1])


def _after(descriptor: int, start: Place, limit: int, only: int | None) -> tuple[_Text, bool]:
    pieces, (offset, skip) = [], start
    while block := journal.read_frames(descriptor, offset):
        for kind, body in journal.frames(block):
            if kind != journal.EVENT:
                pieces.append((offset, skip, bytes(body[skip : skip + limit])))
                if len(body) - skip > limit:
                    return _Text(pieces, start, (offset, skip + limit)), True
                limit -= len(body) - skip
            elif only is not None and _trial_of(body) not in (None, only):
                return _Text(pieces, start, (offset, 0), ends_trial=True), False
            offset, skip = offset + len(body) + journal.OVERHEAD, 0
    return _Text(pieces, start, (offset, skip)), False


def _before(descriptor: int, end: Place, limit: int, first: int) -> tuple[_Text, bool]:
    pieces, (offset, length), skip = [], end, 0
    while True:
        if length:
            skip = max(0, length - limit)
            pieces.append((offset, skip, os.pread(descriptor, length - skip, offset + journal.HEAD_SIZE + skip)))
            limit -= length - skip
        previous = None if skip or offset <= first else journal.frame_before(descriptor, offset)
        if previous is None:
            return _Text(pieces[::-1], (offset, skip), end), bool(skip)
        offset, length = previous[1], 0 if previous[0] == journal.EVENT else previous[2]


def _search(descriptor: int, place: Place, word: bytes, most: int, only: int | None) -> Excerpt:
    """Finds the lines with `word`. Each match is a place and its line's text. A redrawn bar counts as many lines."""
    matches: list[tuple[Place, str]] = []
    more = False
    for _ in range(_SEARCHED_AT_ONCE // _STEP):
        text, more = _after(descriptor, place, _STEP, only)
        size = (text.data.rfind(b"\n") + 1 or len(text.data) - len(word) + 1) if more else len(text.data)
        for start, line in _lines_with(text.data, size, word):
            if len(matches) == most:
                return {"matches": matches, "end": text.place(start), "more": True}
            matches.append((text.place(start), line.decode(errors="replace")))
        place = text.place(size)
        if not more:
            break
    return {"matches": matches, "end": place, "more": more}


def _lines_with(data: bytes, size: int, word: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the start of each line before `size` whose visible text has `word`, and that text around the word."""
    raw = data.replace(b"\r", b"\n")
    if word not in (_CONTROL.sub(b"", raw) if len(raw.translate(None, _UNSEEN)) < len(raw) else raw).lower():
        return
    start = 0
    for line in raw.split(b"\n"):
        shown = _CONTROL.sub(b"", line)
        if 0 <= (at := shown.lower().find(word)) < size - start:
            yield start, shown[max(0, at - _AROUND_A_MATCH) : at + len(word) + _AROUND_A_MATCH]
        start += len(line) + 1


def _find_trial(descriptor: int, offset: int, number: int) -> Excerpt:
    """Finds where a worker began this trial. The answer is that of a search with one match."""
    for _ in range(_SEARCHED_AT_ONCE // _STEP):
        block = journal.read_frames(descriptor, offset)
        for kind, body in journal.frames(block):
            offset += len(body) + journal.OVERHEAD
            if kind == journal.EVENT and _trial_of(body) == number:
                return {"matches": [((offset, 0), "")], "end": (offset, 0), "more": False}
        if not block:
            break
    return {"matches": [], "end": (offset, 0), "more": bool(block)}


def _trial_of(body: bytes | memoryview) -> int | None:
    """The number of the trial that this event begins."""
    event = json.loads(bytes(body))
    return int(event["number"]) if event["event"] == "trial" else None


def _whole_letters(data: bytes) -> int:
    """The length without a UTF-8 sequence that is cut off at the end."""
    for back in range(1, min(3, len(data)) + 1):
        if (byte := data[-back]) >> 6 != 2:
            needed = 4 if byte >= 0xF0 else 3 if byte >= 0xE0 else 2 if byte >= 0xC0 else 1
            return len(data) - back if needed > back else len(data)
    return len(data)
