"""Reads and searches a journal's text from any place in it, at a cost that does not depend on its length.

A place is a frame's offset and a count of that frame's bytes. Stdout and stderr come together, as on a terminal.
"""

from __future__ import annotations

import json
import os

from farcast.runner.protocol import journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Tuple

    from farcast.runner.protocol.answers import Excerpt

    Place = Tuple[int, int]

_SEARCHED_AT_ONCE = 2**26
_STEP = 2**20
_AROUND_A_MATCH = 300


def answer(path: str, action: str, place: Place | None, limit: int, word: str = "") -> tuple[Any, bytes]:
    """`action` is `before`, `after`, `search` or `trial`. The answer has `invalid` if there is no such place."""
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
            return _search(descriptor, place or (0, 0), word.encode(errors="replace").lower(), limit), b""
        if action == "trial":
            return _find_trial(descriptor, (place or (0, 0))[0], int(word)), b""
        if action == "after":
            text, more = _after(descriptor, place or (0, 0), limit)
            size = len(text.data) if ended and not more else _whole_letters(text.data)
            return {"start": text.start, "end": text.place(size), "more": more, "ended": ended}, text.data[:size]
        text, more = _before(descriptor, place or (journal.whole_length(descriptor), 0), limit)
        cut = text.data.find(b"\n", 0, -1) + 1 if more else 0
        size = len(text.data) if ended or place else _whole_letters(text.data)
        return {"start": text.place(cut), "end": text.place(size), "more": more, "ended": ended}, text.data[cut:size]
    finally:
        os.close(descriptor)


class _Text:
    def __init__(self, pieces: list[tuple[int, int, bytes]], start: Place, end: Place) -> None:
        """A piece is a place and the bytes from there on."""
        self.data = b"".join([piece[2] for piece in pieces])
        self.start = start
        self._pieces = pieces
        self._end = end

    def place(self, index: int) -> Place:
        for offset, skip, data in self._pieces if index < len(self.data) else ():
            if index < len(data):
                return offset, skip + index
            index -= len(data)
        return self._end


def _is_place(descriptor: int, place: Place) -> bool:
    offset, skip = place
    if offset and (offset > os.fstat(descriptor).st_size or not journal.frame_before(descriptor, offset)):
        return False
    return not skip or skip < len(next(journal.frames(journal.read_frames(descriptor, offset)), (0, b""))[1])


def _after(descriptor: int, start: Place, limit: int) -> tuple[_Text, bool]:
    pieces, (offset, skip) = [], start
    while block := journal.read_frames(descriptor, offset):
        for kind, body in journal.frames(block):
            if kind != journal.EVENT:
                pieces.append((offset, skip, bytes(body[skip : skip + limit])))
                if len(body) - skip > limit:
                    return _Text(pieces, start, (offset, skip + limit)), True
                limit -= len(body) - skip
            offset, skip = offset + len(body) + journal.OVERHEAD, 0
    return _Text(pieces, start, (offset, skip)), False


def _before(descriptor: int, end: Place, limit: int) -> tuple[_Text, bool]:
    pieces, (offset, length), skip = [], end, 0
    while True:
        if length:
            skip = max(0, length - limit)
            pieces.append((offset, skip, os.pread(descriptor, length - skip, offset + journal.HEAD_SIZE + skip)))
            limit -= length - skip
        previous = None if skip else journal.frame_before(descriptor, offset)
        if previous is None:
            return _Text(pieces[::-1], (offset, skip), end), bool(skip)
        offset, length = previous[1], 0 if previous[0] == journal.EVENT else previous[2]


def _search(descriptor: int, place: Place, word: bytes, most: int) -> Excerpt:
    """Finds the lines with `word`. Each match is a place and its line's text. A redrawn bar counts as many lines."""
    matches: list[tuple[Place, str]] = []
    more = False
    for _ in range(_SEARCHED_AT_ONCE // _STEP):
        text, more = _after(descriptor, place, _STEP)
        size = (text.data.rfind(b"\n") + 1 or len(text.data) - len(word) + 1) if more else len(text.data)
        folded, done = text.data.lower().replace(b"\r", b"\n"), 0
        while 0 <= (at := folded.find(word, done)) < size:
            if len(matches) == most:
                return {"matches": matches, "end": text.place(done), "more": True}
            start, end = folded.rfind(b"\n", 0, at) + 1, folded.find(b"\n", at)
            done = len(folded) if end < 0 else end + 1
            line = text.data[max(start, at - _AROUND_A_MATCH) : min(done, at + len(word) + _AROUND_A_MATCH)]
            matches.append((text.place(start), line.decode(errors="replace").rstrip("\r\n")))
        place = text.place(size)
        if not more:
            break
    return {"matches": matches, "end": place, "more": more}


def _find_trial(descriptor: int, offset: int, number: int) -> Excerpt:
    """Finds where a worker began this trial. The answer is that of a search with one match."""
    for _ in range(_SEARCHED_AT_ONCE // _STEP):
        block = journal.read_frames(descriptor, offset)
        for kind, body in journal.frames(block):
            offset += len(body) + journal.OVERHEAD
            event = json.loads(bytes(body)) if kind == journal.EVENT else {}
            if event.get("event") == "trial" and event["number"] == number:
                return {"matches": [((offset, 0), "")], "end": (offset, 0), "more": False}
        if not block:
            break
    return {"matches": [], "end": (offset, 0), "more": bool(block)}


def _whole_letters(data: bytes) -> int:
    """The length without a UTF-8 sequence that is cut off at the end."""
    for back in range(1, min(3, len(data)) + 1):
        if (byte := data[-back]) >> 6 != 2:
            needed = 4 if byte >= 0xF0 else 3 if byte >= 0xE0 else 2 if byte >= 0xC0 else 1
            return len(data) - back if needed > back else len(data)
    return len(data)
