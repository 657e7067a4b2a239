"""One node's log, a stretch at a time: from the node, or from the client's copy if that is whole or all there is."""

import os
import re
from collections.abc import Iterator

from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import FarcastError, InputError, NotYetError, UnreachableError
from farcast.model.history import Excerpt, Match, Matches
from farcast.runner.protocol import journal
from farcast.runner.protocol.answers import Excerpt as Answer
from farcast.runner.shared import excerpts

_TIMEOUT = 30
_SCREENFULS = 2**14
_LARGEST = 2**20


class Log:
    """A cursor is a string that an excerpt or a match of this log has given."""

    def __init__(
        self, context: NodeContext, job: str, node: int, attempt: int | None, trial: int | None = None
    ) -> None:
        launches = [launch for launch in context.jobs.launches(job) if attempt is None or launch.attempt <= attempt]
        if not launches or (attempt or 0) > context.jobs.get(job).attempts:
            raise InputError(f"job {job} has no attempt {attempt}.")
        self._launch = launches[-1]
        self._launch.require_rank(node)
        self._context = context
        self._node = node
        self._copy = os.path.join(context.home.path, "jobs", job, f"{self._launch.folder(node)}.journal")
        self.attempt = self._launch.attempt
        """The first of those that ran on these nodes, which share one log."""
        self.host = self._launch.placements[node].host
        self._trial: tuple[int, int] | None = None
        if trial is not None:
            self._trial = trial, int(self.require_trial(trial).partition("-")[0])

    def before(self, cursor: str | None = None, size: int = _SCREENFULS) -> Excerpt:
        """Returns whole lines, of about `size` bytes, up to the cursor or the end."""
        return self._excerpt("before", cursor, size)

    def after(self, cursor: str | None = None, size: int = _SCREENFULS) -> Excerpt:
        """Returns at most `size` bytes from the cursor or the start."""
        return self._excerpt("after", cursor, size)

    def search(self, word: str, cursor: str | None = None, most: int = 200) -> Matches:
        """Finds the lines with `word`, whatever the case of its ASCII letters. One call reads up to 64 MB."""
        if not word or len(word) > 1000 or "\n" in word or "\r" in word:
            raise InputError("search for one line of text, of 1 to 1,000 characters.")
        answer, _, _ = self._ask("search", cursor, max(1, most), word)
        matches = [Match(_cursor(place), line) for place, line in answer["matches"]]
        return Matches(matches, _cursor(answer["end"]) if answer["more"] else None)

    def start_of_trial(self, number: int) -> str | None:
        """Returns the cursor at which this trial worker began a trial, if it has."""
        answer: Answer = {"end": (0, 0), "more": True}
        while answer["more"]:
            answer, _, _ = self._ask("trial", _cursor(answer["end"]), 1, str(number))
        return next((_cursor(place) for place, _ in answer["matches"]), None)

    def require_trial(self, number: int) -> str:
        if (cursor := self.start_of_trial(number)) is None:
            raise InputError(f"trial {number} is not in this log. It may be in that of another attempt.")
        return cursor

    def chunks(self) -> Iterator[bytes]:
        """Yields the whole log so far, unchanged."""
        cursor, more = None, True
        while more:
            answer, data, _ = self._ask("after", cursor, _LARGEST)
            cursor, more = _cursor(answer["end"]), answer["more"]
            yield data

    def _excerpt(self, action: str, cursor: str | None, size: int) -> Excerpt:
        answer, data, problem = self._ask(action, cursor, max(16, min(size, _LARGEST)), must_be_whole=False)
        return Excerpt(
            text=data.decode(errors="replace"),
            start=_cursor(answer["start"]),
            end=_cursor(answer["end"]),
            more=answer["more"],
            ended=answer["ended"] or ("absent" in answer and self._is_over()),
            problem=problem,
        )

    def _ask(
        self, action: str, cursor: str | None, limit: int, word: str = "", *, must_be_whole: bool = True
    ) -> tuple[Answer, bytes, str | None]:
        """Without `must_be_whole`, the copy stands in for a node that does not answer, and a warning comes with it."""
        if cursor is not None and not re.fullmatch(r"[0-9]{1,18}-[0-9]{1,6}", cursor):
            raise InputError(f"{cursor!r} is no cursor. Use the `start` or `end` of an excerpt.")
        place = None if cursor is None else (int(cursor.partition("-")[0]), int(cursor.partition("-")[2]))
        context, launch, problem = self._context, self._launch, None
        if not self._copy_is_whole():
            try:
                if not context.has_files(launch):
                    raise UnreachableError(f"{self.host} is gone")
                agent = context.agent(context.route(launch, self._node), may_prompt=False, timeout=_TIMEOUT)
                folder = launch.folder(self._node)
                answer, data = agent.excerpt(
                    folder=folder, action=action, place=place, limit=limit, word=word, trial=self._trial
                )
                return _valid(answer, cursor), data, None
            except NotYetError:
                pass
            except UnreachableError as error:
                if must_be_whole and context.has_files(launch):
                    raise
                problem = f"This log may be incomplete: {error}."
        answer, data = excerpts.answer(self._copy, action, place, limit, word, self._trial)
        if problem and place and place != (0, 0) and ("invalid" in answer or "absent" in answer):
            answer = {"start": place, "end": place, "more": False, "ended": False, "matches": []}
        if problem:
            answer["ended"] = self._is_over()
        return _valid(answer, cursor), data, problem

    def _copy_is_whole(self) -> bool:
        try:
            with open(self._copy, "rb", buffering=0) as file:
                return journal.is_complete(file.fileno())
        except FileNotFoundError:
            return False

    def _is_over(self) -> bool:
        jobs, launch = self._context.jobs, self._launch
        try:
            return not jobs.get(launch.job).active or jobs.latest_launch(launch.job).attempt != launch.attempt
        except FarcastError:
            return True


def _valid(answer: Answer, cursor: str | None) -> Answer:
    if "invalid" in answer:
        raise InputError(f"this log has no place {cursor}. Use a cursor of the same node and attempt.")
    return answer


def _cursor(place: tuple[int, int]) -> str:
    return f"{int(place[0])}-{int(place[1])}"
