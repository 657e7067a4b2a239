"""Lets a script that is slow to start go from one trial to the next without ending.

`FARCAST_NEXT_TRIAL` names a folder with two named pipes. A line written to `done` says that the trial has succeeded,
and `next` answers with the next one's number, or with an empty line if the script is to exit.
"""

from __future__ import annotations

import os
import select
import threading

from farcast.runner.shared.files import remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class NextTrialPipes:
    def __init__(self, path: str, advance: Callable[[], int | None]) -> None:
        remove_tree(path)
        os.mkdir(path, 0o755)
        self._path = path
        self._advance = advance
        self._done, self._next = self._pipe("done"), self._pipe("next")
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.close(self._wakeup_writer)
        self._thread.join()
        for descriptor in (self._done, self._next, self._wakeup_reader):
            os.close(descriptor)
        remove_tree(self._path)

    def _pipe(self, name: str) -> int:
        os.mkfifo(path := os.path.join(self._path, name))
        os.chmod(path, 0o666)  # For a container's user. The job's folder around it is private.
        return os.open(path, os.O_RDWR)

    def _serve(self) -> None:
        while self._done in select.select([self._done, self._wakeup_reader], [], [])[0]:
            os.read(self._done, 4096)
            number = None
            try:
                number = self._advance()
            finally:
                os.write(self._next, b"\n" if number is None else b"%d\n" % number)
