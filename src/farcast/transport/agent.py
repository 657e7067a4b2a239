"""The typed client of the runner's agent. `farcast.runner.protocol` defines each request's keys and its answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import msgspec

from farcast.model.errors import InfrastructureError
from farcast.runner.protocol import answers
from farcast.runner.protocol.machine import Probe
from farcast.transport.channel import Route
from farcast.transport.events import decode_events
from farcast.transport.session import Session, Sessions

if TYPE_CHECKING:
    from farcast.runner.protocol import requests
    from farcast.runner.protocol.events import Event
    from farcast.runner.protocol.trial_records import TrialPage

Answer = TypeVar("Answer")
Payload = bytes | bytearray
Interim = Callable[[Mapping[str, Any], bytearray], None]


def decode(route: Route, answer: Mapping[str, Any], kind: type[Answer]) -> Answer:
    try:
        return msgspec.convert(answer, kind)
    except msgspec.ValidationError as error:
        raise InfrastructureError(f"{route.name}: the runner's answer cannot be read: {error}") from None


def decode_statuses(answer: answers.Status) -> dict[str, list[Event] | None]:
    return {folder: lines and decode_events(lines) for folder, lines in answer["events"].items()}


class AgentClient:
    """The requests that are safe to repeat. Each borrows a session, and tries another if a kept one has died.

    `timeout` is how many seconds of silence mean that the link is dead. Every method raises UnreachableError if the
    link fails, and InfrastructureError if the agent reports an error.
    """

    def __init__(
        self, sessions: Sessions, route: Route, *, may_prompt: bool = True, timeout: float | None = None
    ) -> None:
        self._sessions = sessions
        self._route = route
        self._may_prompt = may_prompt
        self._timeout = timeout

    def ping(self) -> None:
        self._ask("ping", {}, answers.Empty)

    def probe(self, **request: Unpack[requests.Probe]) -> Probe:
        return self._ask("probe", request, Probe)

    def examine(self) -> answers.Examination:
        return self._ask("examine", {}, answers.Examination)

    def abilities(self, **request: Unpack[requests.Abilities]) -> str | None:
        """Why the node cannot run this image or mount buckets, or None if it can."""
        return self._ask("abilities", request, answers.Problem)["problem"]

    def find_rclone(self, **request: Unpack[requests.FindRclone]) -> answers.Problem:
        return self._ask("find_rclone", request, answers.Problem)

    def fetch_snapshots(self, **request: Unpack[requests.FetchSnapshots]) -> str | None:
        """Has the node copy snapshots from another. Returns why it could not, or None."""
        return self._ask("fetch_snapshots", request, answers.Problem)["problem"]

    def status(self, **request: Unpack[requests.Status]) -> dict[str, list[Event] | None]:
        """Each folder's events, or None for a folder that is not there."""
        return decode_statuses(self._ask("status", request, answers.Status))

    def cancel(self, **request: Unpack[requests.Folder]) -> None:
        self._ask("cancel", request, answers.Empty)

    def add_recipient(self, **request: Unpack[requests.AddRecipient]) -> None:
        self._ask("add_recipient", request, answers.Empty)

    def is_stranded(self, **request: Unpack[requests.Folder]) -> bool:
        """Returns whether a step still lacks word from another host, and none is arriving."""
        return self._ask("is_stranded", request, answers.Stranded)["stranded"]

    def trials(self, **request: Unpack[requests.Trials]) -> dict[str, TrialPage]:
        from farcast.runner.protocol.trial_records import TrialPages

        return self._ask("trials", request, TrialPages)["pages"]

    def take_trial(self, **request: Unpack[requests.TakeTrial]) -> bool:
        """Returns whether this request has taken it. If it is repeated after a lost answer, that is False."""
        return self._ask("take_trial", request, answers.Taken)["taken"]

    def excerpt(self, **request: Unpack[requests.Excerpt]) -> tuple[answers.Excerpt, bytes]:
        answer = self._ask("excerpt", request, answers.Excerpt)
        return answer, answer.pop("bytes").encode("latin-1")

    def history(self, **request: Unpack[requests.Folder]) -> answers.History:
        answer = self._ask("history", request, answers.History)
        return {**answer, "events": decode_events(answer["events"])}

    def container(self, **request: Unpack[requests.Folder]) -> answers.RunningContainer | None:
        return self._ask("container", request, answers.Container)["container"]

    def outputs(self, **request: Unpack[requests.Folder]) -> answers.Outputs:
        return self._ask("outputs", request, answers.Outputs)

    def live_outputs(self, **request: Unpack[requests.OutputNumbers]) -> answers.LiveOutputs:
        return self._ask("live_outputs", request, answers.LiveOutputs)

    def upload_outputs(self, **request: Unpack[requests.UploadOutputs]) -> answers.Uploads:
        return self._ask("upload_outputs", request, answers.Uploads)

    def inventory(self, **request: Unpack[requests.Inventory]) -> list[answers.FolderSummary]:
        folders = self._ask("inventory", request, answers.Inventory)["folders"]
        for folder in folders:
            folder["events"] = decode_events(folder["events"])
        return folders

    def describe(self, **request: Unpack[requests.Folder]) -> answers.Adopted:
        return self._ask("describe", request, answers.Adopted)

    def load(self) -> answers.Load:
        return self._ask("load", {}, answers.Load)

    def usage(self, **request: Unpack[requests.Folders]) -> dict[str, answers.Latest]:
        return self._ask("usage", request, answers.Usages)["folders"]

    def delivered(self, **request: Unpack[requests.Folder]) -> None:
        self._ask("delivered", request, answers.Empty)

    def holding(self) -> list[str]:
        """The jobs that no client has marked as delivered."""
        return self._ask("holding", {}, answers.Jobs)["jobs"]

    def attend(self, **request: Unpack[requests.Attend]) -> bool:
        """Returns whether the node has the job's folder."""
        return self._ask("attend", request, answers.Known)["known"]

    def claim_message(self, **request: Unpack[requests.ClaimMessage]) -> list[str]:
        """The channels on which the caller, and nobody else, is to send this event."""
        return self._ask("claim_message", request, answers.Channels)["channels"]

    def write_job_file(self, **request: Unpack[requests.WriteJobFile]) -> None:
        self._ask("write_job_file", request, answers.Empty)

    def remove_workspaces(self, **request: Unpack[requests.Cluster]) -> int:
        """Returns the bytes freed."""
        return self._ask("remove_workspaces", request, answers.Freed)["freed"]

    def collect_garbage(self, **request: Unpack[requests.CollectGarbage]) -> answers.Garbage:
        return self._ask("collect_garbage", request, answers.Garbage)

    def _ask(self, do: str, request: Mapping[str, object], kind: type[Answer]) -> Answer:
        answer = self._sessions.ask(self._route, do, may_prompt=self._may_prompt, patience=self._timeout, **request)
        return decode(self._route, answer, kind)


class AgentSession:
    """The requests that belong to one session: streams, and those that depend on what was sent before them.

    A method that returns None does not wait. The answer to the next request vouches for it.
    """

    def __init__(self, session: Session, *, timeout: float | None = None) -> None:
        self._session = session
        self._timeout = timeout

    def warm_up(self, **request: Unpack[requests.WarmUp]) -> None:
        self._session.tell("warm_up", **request)

    def flush(self) -> None:
        """Waits until the agent has handled everything that was sent."""
        self._ask("ping", {}, answers.Empty)

    def missing(self, **request: Unpack[requests.Missing]) -> list[str]:
        return self._ask("missing", request, answers.Digests)["digests"]

    def pack(self, chunks: Iterable[Payload], **request: Unpack[requests.Pack]) -> None:
        """The node keeps the pack only if `chunks` ends without an error."""
        self._send("pack", request, chunks)
        self._session.send({"intact": True})

    def snapshot(self, manifest: bytes, **request: Unpack[requests.Snapshot]) -> None:
        self._send("snapshot", request, [manifest])

    def serve_snapshots(self, **request: Unpack[requests.ServeSnapshots]) -> int | None:
        """Returns the port on which the node serves them until `stop_serving`, or None if it cannot."""
        return self._ask("serve_snapshots", request, answers.Port)["port"]

    def stop_serving(self) -> None:
        self._session.send({})

    def install_rclone(self, chunks: Iterable[Payload], **request: Unpack[requests.InstallRclone]) -> None:
        """Waits until rclone is installed."""
        self._send("install_rclone", request, chunks)
        self._receive(answers.Empty)

    def prepare_environment(self, hear: Interim, **request: Unpack[requests.PrepareEnvironment]) -> answers.Prepared:
        """`hear` gets the lines of progress and the proxy's messages that come before the answer."""
        return self._ask_aloud("prepare_environment", request, answers.Prepared, hear)

    def check_environment(self, **request: Unpack[requests.CheckEnvironment]) -> str | None:
        """Returns why the job's dependencies cannot be solved, or None."""
        return self._ask_aloud("check_environment", request, answers.Problem, lambda *_: None)["problem"]

    def submit(self, ranks: list[requests.Submit]) -> list[list[str]]:
        """Submits several ranks in one round trip. Returns for each the command that runs it, if it was only staged."""
        for request in ranks:
            self._send("submit", request)
        return [self._receive(answers.Command)["command"] for _ in ranks]

    def confirm(self, **request: Unpack[requests.Folder]) -> None:
        self._send("confirm", request)

    def tail(self, **request: Unpack[requests.Tail]) -> tuple[int, int, int]:
        return self._ask("tail", request, answers.Tail)["start"]

    def journal(self, **request: Unpack[requests.Journal]) -> Iterator[tuple[answers.JournalPiece, bytearray]]:
        """Yields each message of the stream with its payload. The session is usable again once the stream has ended."""
        self._send("journal", request)
        while "more" in (received := self._session.receive(self._timeout))[0]:
            piece = decode(self._session.route, received[0], answers.JournalPiece)
            if lines := piece.get("events"):
                piece["events"] = decode_events(lines)
            yield piece, received[1]

    def fetch(self, **request: Unpack[requests.OutputFiles]) -> Download:
        self._send("fetch", request)
        return Download(self._session, self._timeout)

    def copy(self, **request: Unpack[requests.Copy]) -> tuple[answers.CopyListing, Download]:
        """In place of a digest, a file that has stayed as it was listed has an empty text."""
        return self._ask("copy", request, answers.CopyListing), Download(self._session, self._timeout)

    def read_job_file(self, **request: Unpack[requests.ReadJobFile]) -> tuple[str, bytes] | None:
        """Returns the file's stamp and content, unless it is missing or still has that stamp."""
        self._send("read_job_file", request)
        answer, content = self._session.receive(self._timeout)
        stamp = decode(self._session.route, answer, answers.Stamp)["stamp"]
        return (stamp, bytes(content)) if stamp else None

    def read_folder(self, **request: Unpack[requests.Folder]) -> Download | None:
        """Returns what `write_folder` takes, or None if the node has no such job that has ended."""
        has_it = self._ask("read_folder", request, answers.Known)["known"]
        return Download(self._session, self._timeout) if has_it else None

    def write_folder(self, chunks: Iterable[Payload], **request: Unpack[requests.Folder]) -> None:
        """Waits until the folder is whole."""
        self._send("write_folder", request, filter(None, chunks))
        self._session.send({})
        self._receive(answers.Empty)

    def connections(self) -> str:
        """Returns what identifies the node's loopback. From then on the session carries `runner.shared.streams`."""
        return self._ask("connections", {}, answers.Network)["network"]

    def _ask(self, do: str, request: Mapping[str, object], kind: type[Answer]) -> Answer:
        self._send(do, request)
        return self._receive(kind)

    def _ask_aloud(self, do: str, request: Mapping[str, object], kind: type[Answer], hear: Interim) -> Answer:
        self._send(do, request)
        while "problem" not in (received := self._session.receive(self._timeout))[0]:
            hear(*received)
        return decode(self._session.route, received[0], kind)

    def _send(self, do: str, request: Mapping[str, object], chunks: Iterable[Payload] = ()) -> None:
        self._session.tell(do, **request)
        for chunk in chunks:
            self._session.send({}, chunk)

    def _receive(self, kind: type[Answer]) -> Answer:
        return decode(self._session.route, self._session.receive(self._timeout)[0], kind)


class Download:
    """Iterating gives the bytes of the requested files, back to back. `digests` is set when that has ended."""

    def __init__(self, session: Session, timeout: float | None) -> None:
        self.digests: list[str | None] | None = None
        self._session = session
        self._timeout = timeout

    def __iter__(self) -> Download:
        return self

    def __next__(self) -> bytearray:
        if self.digests is None:
            message, payload = self._session.receive(self._timeout)
            if "more" in message:
                return payload
            self.digests = decode(self._session.route, message, answers.Sent)["digests"]
        raise StopIteration
