"""The job: what every format is read into and every scheduler runs. Its fields are the keys of the native file.

A struct's `short_form` names the key that a lone value stands for. Paths on the client are absolute or start with `~`.
"""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct, field

from farcast.model.batch import Pbs, Slurm
from farcast.model.fields import (
    Count,
    Duration,
    Label,
    Line,
    NodePath,
    Pause,
    Ports,
    Price,
    Size,
    Text,
    Variable,
    doc,
    matching,
)
from farcast.model.kubernetes import Kubernetes
from farcast.model.notify import NotifyEvent
from farcast.model.ray import Ray
from farcast.model.resources import Resources
from farcast.model.suite import SuiteEntry

STEP_SCHEME = "step://"
JOB_SCHEME = "job://"

RetryReason = Literal["failure", "timeout", "out_of_memory", "node_failure", "preemption", "stall"]
Filters = tuple[Annotated[str, matching(r"^[-+] .+$", "`+ PATTERN` or `- PATTERN`")], ...]


class Workdir(Struct, frozen=True, kw_only=True):
    path: Annotated[Text | None, doc("A folder on the client.")] = None
    include_git: Annotated[bool, doc("Send `.git` too, for builds that read their version from it.")] = False
    use_gitignore: Annotated[bool, doc("`false`: only `ignore_files` and `filters` leave files out.")] = True
    ignore_files: Annotated[
        tuple[Text, ...],
        doc("Files with gitignore rules that follow git's own: they leave more out, and `!` brings back."),
    ] = (".farcastignore",)
    filters: Annotated[Filters, doc("rsync's rules, such as `+ *.py` and `- *`. The first match decides.")] = ()
    git: Annotated[Text | None, doc("A repository to clone, in place of `path`.")] = None
    ref: Annotated[Label | None, doc("Branch, tag or commit of `git`.")] = None
    token: Annotated[Variable | None, doc("The secret that holds an access token for `git`.")] = None

    short_form: ClassVar[str] = "path"


class Image(Struct, frozen=True, kw_only=True):
    name: Annotated[Label, doc("The container image.")]
    pull: Annotated[Literal["missing", "always", "never"], doc("When to fetch the image.")] = "missing"
    prefer: Annotated[
        Literal["pyxis", "apptainer", "docker", "podman"] | None,
        doc("The engine to try first, unless the target names one."),
    ] = None
    registry: Annotated[Label | None, doc("The registry to log in to. Default: the one in `name`.")] = None
    username: Annotated[Label | None, doc("The user at a private registry.")] = None
    username_secret: Annotated[Variable | None, doc("The secret that holds that user, in place of `username`.")] = None
    password_secret: Annotated[Variable | None, doc("The secret that holds the registry's password.")] = None
    mounts: Annotated[
        tuple[Line, ...], doc("Paths of the node to mount: `PATH`, `PATH:INSIDE`, `PATH:INSIDE:ro`.")
    ] = ()
    user: Annotated[Label | None, doc("The user inside the container, as `name`, `uid` or `uid:gid`.")] = None
    privileged: Annotated[bool, doc("Give the container the node's devices and capabilities.")] = False
    options: Annotated[tuple[Line, ...], doc("More arguments for the engine's `run`, one argument each.")] = ()
    post_launch: Annotated[tuple[Text, ...], doc("Commands to run in the container once it has started.")] = ()

    short_form: ClassVar[str] = "name"


class Input(Struct, frozen=True, kw_only=True):
    source: Annotated[Text, doc("A file or folder on the client, a URL, or `job://ID/PATH`.")] = field(name="from")
    mode: Annotated[Literal["copy", "stream"], doc("Copy before the job starts, or mount a bucket.")] = "copy"
    filters: Annotated[Filters, doc("rsync's rules, such as `+ *.csv` and `- *`. The first match decides.")] = ()
    writable: Annotated[bool, doc("With `stream`: what the job writes there goes to the bucket.")] = False
    create: Annotated[bool, doc("Make the bucket if it does not exist.")] = False
    cache: Annotated[Size | None, doc("With `stream`: the most disk space for cached data.")] = None
    endpoint: Annotated[Line | None, doc("The URL of an S3-compatible store.")] = None
    credentials: Annotated[
        Literal["client", "node"], doc("`node`: the nodes use their own for the bucket, and test it themselves.")
    ] = "client"
    existing: Annotated[
        Literal["error", "keep"], doc("When the node has a different file of its own there: fail, or warn and use it.")
    ] = "error"

    short_form: ClassVar[str] = "from"


class Output(Struct, frozen=True, kw_only=True):
    to: Annotated[Text, doc("A folder on the client, or a URL. It may hold `{job_id}` and `{job_name}`.")]
    filters: Annotated[Filters, doc("rsync's rules, such as `+ *.pt` and `- *`. The first match decides.")] = ()
    every: Annotated[Duration | None, doc("Also deliver it this often while the job runs.")] = None
    restore: Annotated[bool, doc("Fetch it back from the bucket before a retry.")] = False
    endpoint: Annotated[Line | None, doc("The URL of an S3-compatible store.")] = None
    credentials: Annotated[
        Literal["client", "node"], doc("`node`: the nodes use their own for the bucket, and test it themselves.")
    ] = "client"

    short_form: ClassVar[str] = "to"


class Volume(Struct, frozen=True, kw_only=True):
    name: Annotated[Label | None, doc("A volume of the cloud, or a claim in Kubernetes.")] = None
    host_path: Annotated[Line | None, doc("A folder of the machine, in place of `name`.")] = None
    size: Annotated[Size | None, doc("Alone: scratch space that ends with the cluster. With `name`: its size.")] = None
    sub_path: Annotated[Line | None, doc("Mount only this folder of the volume.")] = None
    read_only: Annotated[bool, doc("The job cannot write there.")] = False
    optional: Annotated[bool, doc("Run without it where it cannot be mounted.")] = False

    short_form: ClassVar[str] = "name"


class Retry(Struct, frozen=True, kw_only=True):
    attempts: Annotated[Count, doc("Most attempts, the first included.")] = 1
    when: Annotated[tuple[RetryReason, ...], doc("The endings that are tried again.")] = (
        "failure",
        "out_of_memory",
        "node_failure",
        "preemption",
        "stall",
    )
    delay: Annotated[Pause, doc("Wait between attempts.")] = 0
    exit_codes: Annotated[tuple[int, ...], doc("Exit codes that are tried again, whatever `when` says.")] = ()
    wait_for_capacity: Annotated[Duration | None, doc("Keep asking this long when no machine is to be had.")] = None

    short_form: ClassVar[str] = "attempts"


class Job(Struct, frozen=True, kw_only=True):
    name: Annotated[Label | None, doc("Shown in `jobs`, and usable in place of the id. Default: the folder's.")] = None
    project: Annotated[Label | None, doc("Jobs of one project share workspaces. Default: one per folder.")] = None
    target: Annotated[Label | None, doc("Where to run when `--on` is not given.")] = None
    login: Annotated[Label | None, doc("The user name at `target`, if the target names none.")] = None
    cluster: Annotated[Label | None, doc("A cluster to make or reuse when `-c` is not given.")] = None
    workdir: Annotated[Workdir | None, doc("The code. Default: this file's folder; null sends nothing.")] = None
    image: Annotated[Image | None, doc("Run inside this container.")] = None
    python: Annotated[Label | None, doc("The version of Python, such as `3.12`, or a range.")] = None
    dependencies: Annotated[
        tuple[Line, ...] | None,
        doc("A requirements file, `pyproject.toml` or `environment.yml` in the workdir, or a list of packages."),
    ] = None
    nodes: Annotated[Count, doc("Number of machines.")] = 1
    resources: Annotated[Resources, doc("Minimums for each node.")] = Resources()
    env: Annotated[dict[Variable, str], doc("Environment variables. Values keep the text as typed.")] = {}
    node_env: Annotated[
        dict[Variable, str], doc("Variables made on each node: `{NAME}` is replaced by that variable of Farcast's.")
    ] = {}
    secrets: Annotated[tuple[Variable, ...], doc("Variables from `farcast secrets`, else from your environment.")] = ()
    inputs: Annotated[dict[NodePath, Input], doc("Path on the node: where it comes from.")] = {}
    outputs: Annotated[dict[NodePath, Output], doc("Path on the node: where it goes.")] = {}
    volumes: Annotated[dict[NodePath, Volume], doc("Path on the node: the volume to mount there.")] = {}
    results_dir: Annotated[Line | None, doc("A folder on the nodes' shared storage for results and logs.")] = None
    ports: Annotated[tuple[Ports, ...], doc("Ports of the first node to make reachable.")] = ()
    setup: Annotated[str | None, doc("Script that builds the environment.")] = None
    setup_mode: Annotated[
        Literal["once", "always", "inline"],
        doc("Run `setup` once per workspace, before every job, or before every job in the same shell as `run`."),
    ] = "once"
    setup_as_root: Annotated[bool, doc("Run `setup` as root, on machines that Farcast creates.")] = False
    setup_timeout: Annotated[Duration | None, doc("A limit for `setup`, which then is no part of `timeout`.")] = None
    prepare: Annotated[str | None, doc("Script that runs before every `run`, on the same nodes.")] = None
    prepare_timeout: Annotated[Duration | None, doc("A limit for `prepare`, which then is no part of `timeout`.")] = (
        None
    )
    run: Annotated[Text, doc("The job's script.")]
    run_on: Annotated[Literal["all", "first"], doc("`first`: the script starts the other nodes' work itself.")] = "all"
    batch_script: Annotated[
        Literal["slurm", "pbs"] | None,
        doc("`run` is a batch script of this kind: it runs once, with that scheduler's variables, on any target."),
    ] = None
    teardown: Annotated[str | None, doc("Script that runs when the cluster is deleted.")] = None
    shell: Annotated[tuple[Text, ...], doc("The command that is given each script's path.")] = (
        "bash",
        "-eo",
        "pipefail",
    )
    timeout: Annotated[Duration | None, doc("Limit for one attempt, from when it leaves the queue.")] = None
    stall_timeout: Annotated[
        Duration | None, doc("Fail an attempt whose log and outputs have been silent this long on every node.")
    ] = None
    min_gpu_utilization: Annotated[
        Annotated[int, Meta(ge=0, le=100)] | None,
        doc("A percentage. With it, an attempt stalls only when one of its GPUs stays below that for `stall_timeout`."),
    ] = None
    grace: Annotated[Pause, doc("Time between SIGTERM and SIGKILL when the job is stopped.")] = 10
    retry: Annotated[Retry, doc("A number of attempts, or the long form.")] = Retry()
    notify: Annotated[
        tuple[NotifyEvent, ...] | None, doc("The events to send a message for. Default: those in `config.yaml`.")
    ] = None
    priority: Annotated[int | None, doc("Among queued jobs, a higher number starts first.")] = None
    idle_timeout: Annotated[Pause | None, doc("How long rented machines may stay idle.")] = None
    on_idle: Annotated[Literal["down", "stop", "keep"], doc("What becomes of rented machines once idle.")] = "down"
    max_cost: Annotated[Price | None, doc("End the job before it costs more dollars than this.")] = None
    labels: Annotated[dict[Line, str], doc("Tags for rented machines, and labels for Kubernetes objects.")] = {}
    slurm: Annotated[Slurm, doc("Settings that only Slurm has.")] = Slurm()
    pbs: Annotated[Pbs, doc("Settings that only PBS has.")] = Pbs()
    kubernetes: Annotated[Kubernetes, doc("Settings that only Kubernetes has.")] = Kubernetes()
    ray: Annotated[Ray | None, doc("Start a Ray cluster on the nodes; `{}` takes the defaults.")] = None
    test: Annotated[SuiteEntry | None, doc("Makes the job one test of a suite.")] = None

    @property
    def has_environment(self) -> bool:
        """Farcast gives it a Python environment. An empty list of `dependencies` asks for an empty one."""
        return self.dependencies is not None or self.python is not None


def long_form(job: Job) -> dict[str, Any]:
    """The job as plain data with every key spelled out. It is itself a valid native file."""
    data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(job))
    return data


def names_folder(path: str) -> bool:
    """Whether a path on the node can only be a folder, so that an input of one file goes into it."""
    return path == "~" or path.rpartition("/")[2] in ("", ".", "..")


def is_url(location: str) -> bool:
    scheme, separator, _ = location.partition("://")
    return bool(separator) and scheme.replace("+", "").isalnum()


def job_part(location: str) -> tuple[str, str] | None:
    """Returns the job and the path of `job://ID/PATH`, and None for any other location."""
    job, _, path = location.removeprefix(JOB_SCHEME).partition("/")
    return (job, path.strip("/")) if location.startswith(JOB_SCHEME) else None
