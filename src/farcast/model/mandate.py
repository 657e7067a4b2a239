"""What a controller is given, beside the records of its work. It travels as a secret, and is never stored."""

from typing import Any, ClassVar

from msgspec import Struct

from farcast.model.launch import Detours

PRIVATE_FOLDER = "{private}"
"""In a variable's value, it stands for the folder that has the mandate's files."""


class SshHost(Struct, frozen=True, kw_only=True):
    """A host as the client's own SSH configuration describes it."""

    name: str
    address: tuple[str, str, str]
    """The user, the host name and the port."""
    settings: tuple[str, ...] = ()
    """More lines for its section of an SSH configuration."""
    jumps: tuple["SshHost", ...] = ()
    host_keys: str = ""


class Credentials(Struct, frozen=True, kw_only=True):
    """What it takes to use one target or cloud from another machine."""

    words: str | None = None
    """Names the secret parts to the user. None if it has none."""
    warning: str | None = None
    variables: dict[str, str] = {}
    files: dict[str, str] = {}
    paths: dict[str, str] = {}
    """For each path in the target's settings, the one of `files` to read in its place."""
    extra: str | None = None
    """The extra of Farcast's that it needs."""
    is_local: bool = False
    """The target can be used only from the client's own machine."""


class Mandate(Struct, frozen=True, kw_only=True):
    format: int = 1
    work: str
    """The id of the job, sweep, suite or pipeline."""
    client_home: str | None
    """It is set if the controller runs on the client's own machine."""
    config: dict[str, Any]
    """The parts of `config.yaml` that the work uses."""
    secrets: dict[str, str] = {}
    variables: dict[str, str] = {}
    files: dict[str, str] = {}
    paths: dict[str, list[str]] = {}
    hosts: tuple[SshHost, ...] = ()
    own_hosts: tuple[SshHost, ...] = ()
    """The hosts among which the controller's own is."""
    ssh_keys: tuple[str, ...] = ()
    """Those of `files` that are private SSH keys which the user has named."""
    client_key: str | None = None
    """The public key with which the client logs in to rented machines. The controller's own is the file `key`."""
    buckets: dict[str, Any] = {}
    """The access to each place in a bucket, by the start of its URL."""
    indexes: Any = None


class Posting(Struct, frozen=True):
    """Makes a context a controller's."""

    mandate: Mandate
    detours: Detours
    key: str
    """The path of its private key for rented machines."""


class ControllerSettings(Struct, frozen=True, kw_only=True):
    """`controller` in `config.yaml`."""

    target: str
    keys: tuple[str, ...] = ()

    short_form: ClassVar[str] = "target"
