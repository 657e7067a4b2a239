"""rclone, as both sides drive it: the client to test a bucket, a node to move the data."""

from __future__ import annotations

import contextlib
import os
import re
import selectors
import subprocess
import tempfile
import time

from farcast.runner.shared import programs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from farcast.runner.protocol.spec import Store

REMOTE = "bucket"

_FOREIGN = ("RCLONE_", "AWS_", "AZURE_", "GOOGLE_")
_LONG_TIMEOUTS = ["--contimeout=15s", "--timeout=2m", "--low-level-retries=5", "--retries=2", "--retries-sleep=1s"]
_SHORT_TIMEOUTS = ["--contimeout=10s", "--timeout=20s", "--low-level-retries=1", "--retries=1"]
_ONE_NAME = ["--no-traverse", "--s3-list-chunk=100", "--azureblob-list-chunk=100"]
"""These flags keep rclone, when it is given the name of one file, from listing all the others beside it."""
_FIRST_POLL, _POLL_INTERVAL, _LONGEST_OUTAGE = 3, 30, 600
_MISSING = r"NoSuchBucket|ContainerNotFound|directory not found|bucket does not exist|Error 404|StatusCode: 404"
_REJECTED = (
    r"InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken|AuthenticationFailed|invalid_grant"
    r"|NoCredentialProviders|failed to refresh cached credentials|could not find default credentials"
)
_DENIED = r"AccessDenied|Authorization\w*(Failure|Mismatch)|Forbidden|(Error|StatusCode:|RESPONSE|status code:) 40[13]"
_UNREACHABLE = r"dial tcp|connection reset|no such host|i/o timeout|\bEOF\b|broken pipe|no answer in|server closed|x509"


class BucketError(Exception):
    """The message says what is wrong with which bucket, and what to do. `kind` is for programs."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Bucket:
    """One location in one store. `check` is called while rclone runs, and ends it by raising."""

    def __init__(self, program: str, store: Store, check: Callable[[], None] | None = None) -> None:
        self.url = store["url"]
        self.root = f"{REMOTE}:{store['path']}"
        self._program = program
        self._store = store
        self._check = check

    def at(self, name: str) -> str:
        return f"{self.root}/{name}"

    @contextlib.contextmanager
    def prepared(self, *arguments: str, hasty: bool = False) -> Iterator[tuple[list[str], dict[str, str], list[int]]]:
        """A command, its variables and the descriptors that it needs. No credential gets a name on the disk."""
        settings = self._store["settings"]
        own_chain = settings.get("env_auth") and not self._store["key_file"]
        dropped = _FOREIGN[:1] if own_chain else _FOREIGN
        env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        env.update({f"RCLONE_CONFIG_{REMOTE}_{name}".upper(): value for name, value in settings.items()})
        command = [self._program, "--config=", *(_SHORT_TIMEOUTS if hasty else _LONG_TIMEOUTS), *arguments]
        with contextlib.ExitStack() as stack:
            keep = []
            if self._store["key_file"]:
                file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
                file.write(self._store["key_file"].encode())
                file.seek(0)
                keep.append(file.fileno())
                env["GOOGLE_APPLICATION_CREDENTIALS"] = f"/dev/fd/{file.fileno()}"
            yield command, env, keep

    def run(self, verb: str, *arguments: str, hasty: bool = False) -> str:
        """`verb` is `read` or `write`, for the message of the BucketError."""
        outages = OutageWatch(self)

        def check() -> None:
            if self._check:
                self._check()
            if not hasty:
                outages.check()

        with self.prepared(*arguments, hasty=hasty) as (command, env, keep):
            done = programs.run(command, check, env=env, keep=keep, seconds=60 if hasty else float("inf"))
        if not done.ok:
            raise self.error(verb, done.errors)
        return done.output

    def is_file(self, name: str = "") -> bool:
        path = self.at(name) if name else self.root
        try:
            # Without `--files-only`, a folder would be listed.
            found = self.run("read", "lsjson", "--stat", "--files-only", "--no-mimetype", path)
        except BucketError as error:
            if error.kind == "missing":
                return False
            raise
        return bool(re.search(r'"IsDir":\s*false', found))

    def first_file(self) -> str | None:
        """The name of one file, found without listing what may be millions."""
        with self._started("lsf", "-R", "--files-only", *_ONE_NAME, self.root) as process:
            assert process.stdout is not None
            if line := process.stdout.readline():
                return os.fsdecode(line[:-1])
            errors = process.communicate()[1].decode(errors="replace")
        if process.returncode and "HeadObject" in errors:
            # S3 says why it refuses only in the answer to a listing.
            with self.prepared("lsf", self.at(".farcast-test/"), hasty=True) as (command, env, keep):
                errors += programs.run(command, env=env, keep=keep).errors
        if process.returncode:
            raise self.error("read", errors)
        return None

    def test_reading(self, *, may_be_empty: bool, create: bool = False) -> None:
        """Tries to read the location. With `create`, a missing bucket is made."""
        if not (may_be_empty or create) and self._gives_a_byte():
            return
        try:
            name = self.first_file()
        except BucketError as error:
            if error.kind != "missing" or not create:
                raise
            self._create()
            return
        if name is None:
            if not (may_be_empty or create) and "/" in self._store["path"]:
                raise BucketError("empty", f"there is nothing at {self.url}, though its bucket exists. Check the path")
            return
        itself = name == self._store["path"].rpartition("/")[2] and self.is_file()
        self.run("read", "cat", "--head=1", "--discard", *_ONE_NAME, self.root if itself else self.at(name), hasty=True)

    def _gives_a_byte(self) -> bool:
        """Lists and reads in one run of rclone, as a sound input allows. It cannot tell what is wrong with another."""
        words = ("cat", "--head=1", "--separator=.", *_ONE_NAME, self.root)  # The separator speaks for an empty file.
        with self._started(*words) as process:
            assert process.stdout is not None
            with selectors.DefaultSelector() as streams:
                for stream in filter(None, (process.stdout, process.stderr)):
                    streams.register(stream, selectors.EVENT_READ)
                has_spoken = [key.fileobj for key, _ in streams.select(_FIRST_POLL)] == [process.stdout]
            return has_spoken and bool(process.stdout.read(1))

    @contextlib.contextmanager
    def _started(self, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        """Starts a command of which only the first words are wanted."""
        with self.prepared(*arguments, hasty=True) as (command, env, keep):
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            with subprocess.Popen(command, env=env, pass_fds=keep, **pipes) as process:  # type: ignore[call-overload]
                try:
                    yield process
                finally:
                    process.kill()

    def test_writing(self) -> None:
        may_list = True
        try:
            self.first_file()  # Some stores would make a missing bucket for the write.
        except BucketError as error:
            if error.kind != "denied":
                raise
            may_list = False
        probe = self.at(f".farcast-test-{os.urandom(6).hex()}")
        with tempfile.NamedTemporaryFile() as empty:
            self.run("write", "copyto", "--no-check-dest", empty.name, probe, hasty=True)
        with contextlib.suppress(BucketError):
            self.run("write", "deletefile", probe, hasty=True)
        if not may_list:
            raise self.error("list", "AccessDenied")

    def _create(self) -> None:
        settings = {**self._store["settings"], "no_check_bucket": "false", "no_check_container": "false"}
        store: Store = {**self._store, "settings": settings}
        Bucket(self._program, store).run("create", "mkdir", self.root.partition("/")[0], hasty=True)

    def error(self, verb: str, log: str) -> BucketError:
        lines = [re.sub(r"^[\d/]+ [\d:]+ \w+ ?: ", "", line).strip() for line in log.splitlines()]
        lines = [line for line, whole in zip(lines, log.splitlines()) if " ERROR " in whole] + lines[::-1]
        said = next((line for line in lines if re.search(r"\w{3}", line)), "rclone gave no reason")
        said = re.sub(r"(https?://[^\s?\"]*)\?[^\s\"]*", r"\1", said)[:600].rstrip(".")  # A query may hold a signature.
        bucket, whose = self._store["path"].partition("/")[0], self._store["whose"]
        doing = {"write": "write to"}.get(verb, verb)
        if "no space left" in log or "disk quota" in log:
            return BucketError("full", f"cannot {doing} {self.url}: the node's disk is full. Make room there")
        if re.search(_REJECTED, log):
            return BucketError("rejected", f"{self.url} does not accept {whose}: they are wrong, or have expired")
        if re.search(_DENIED, log):
            return BucketError("denied", f"no permission to {doing} {self.url} with {whose}. {self._store['advice']}")
        if re.search(_MISSING, log):
            return BucketError("missing", f"the bucket `{bucket}` of {self.url} does not exist. Check its name")
        if re.search(_UNREACHABLE, log):
            return BucketError("away", f"cannot reach the store of {self.url}: {said.rpartition(': ')[2]}")
        return BucketError("other", f"cannot {doing} {self.url}: {said}")


class OutageWatch:
    """Notices that a store is down. rclone would go on trying each of a million files for a minute."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._began = time.monotonic()
        self._next = self._began + _FIRST_POLL
        self._down_since: float | None = None

    def check(self) -> None:
        """Raises BucketError if the store is down. The longer the work has gone well, the longer an outage may last."""
        if (now := time.monotonic()) < self._next:
            return
        try:
            self._bucket.run("read", "lsf", self._bucket.at(".farcast-test/"), hasty=True)
        except BucketError as error:
            if error.kind == "away":
                self._down_since = self._down_since or now
                if now - self._down_since >= min(_LONGEST_OUTAGE, self._down_since - self._began):
                    raise
                self._next = time.monotonic() + 1
                return
        self._down_since, self._next = None, time.monotonic() + min(_POLL_INTERVAL, 2 * (now - self._began))
