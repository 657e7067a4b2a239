"""Finds a failed job's own error in the end of its log, and the likely remedy. Pure."""

import re

from msgspec import Struct

_MOST_LINES, _PLAIN_LINES, _LONGEST_LINE = 8, 5, 400
_TRACEBACK = "Traceback (most recent call last):"
_RANK = re.compile(r"^\[rank(\d+)\]: ?")
_FIRST_RANK = re.compile(r"Root Cause \(first observed failure\):.*?rank *: (\d+)", re.DOTALL)
_LAUNCHER_LINE = re.compile(
    r"^(\[rank\d+\]: ?)?\[?[WEI]\d{3,4} [\d:.]+ |^\[[\d :,-]+\] .*(torch\.distributed|launch\.py)"
)
_LAUNCHER_ERROR = re.compile(r"elastic\.multiprocessing\.|elastic\.rendezvous\.|accelerate/commands/launch\.py")
_ECHO = re.compile(
    r"Connection (closed|reset) by peer|remote process exited|DistNetworkError|DistStoreError|SignalException"
    r"|Watchdog caught collective operation timeout|Broken pipe"
)
"""What the other ranks of a job say once one has failed."""
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PACKAGES = {"cv2": "opencv-python", "PIL": "pillow", "sklearn": "scikit-learn", "yaml": "PyYAML"}
_PACKAGES |= {"skimage": "scikit-image", "hydra": "hydra-core", "dotenv": "python-dotenv", "bs4": "beautifulsoup4"}
_REMEDIES = {
    r"No module named '?farcast\.runner": (
        "A part of Farcast's runner was deleted from the node, as by a purge. `farcast rerun {job}` sends it again."
    ),
    r"No module named '?farcast\b": (
        "Add Farcast to the job's `dependencies` by the path of its wheel or by its git URL. "
        "It is not published under its name."
    ),
    r"(CUDA|HIP)( error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|RESOURCE_EXHAUSTED: Out of memory": (
        "The GPU ran out of memory. Use a smaller batch, or ask for a larger GPU with `resources.gpus.vram`."
    ),
    r"No space left on device|Disk quota exceeded": (
        "A disk is full. `farcast gc` frees what old jobs hold, and the target's `root` or `resources.disk` gives more."
    ),
    r"\bpython: (command )?not found": (
        "This node has no `python`. Write `python3`, or name the job's `dependencies`, whose environment has one."
    ),
    r"\(Pdb\)|ipdb>|BdbQuit|EOFError: EOF when reading a line|a terminal is required|/dev/tty": (
        "It stopped at a prompt, and had no terminal. `farcast rerun {job} -i` gives it yours."
    ),
}


class Failure(Struct, frozen=True, kw_only=True):
    node: int
    """The rank that failed first."""
    lines: list[str]
    """The last lines of its error, without those of a launcher that was shutting down."""
    remedy: str | None = None
    is_buried: bool = False
    """Other lines follow them in the log."""
    is_echo: bool = False
    """The error only says that another rank has gone, or there is none."""


def failure_in(text: str, node: int, job: str) -> Failure:
    lines = [line.rstrip("\r").rpartition("\r")[2].rstrip() for line in _COLOUR.sub("", text).split("\n")]
    lines = [line for line in lines if line]
    own = [line for line in lines if not _LAUNCHER_LINE.match(line)]
    by_rank: dict[str | None, list[str]] = {}
    for line in own:
        by_rank.setdefault(found[1] if (found := _RANK.match(line)) else None, []).append(line)
    first = found[1] if (found := _FIRST_RANK.search(text)) else None
    errors = [
        error
        for rank in sorted(by_rank, key=lambda rank: (rank != first, rank is None))
        for error in _errors(by_rank[rank])
    ]
    causes = [error for error in errors if not _LAUNCHER_ERROR.search("\n".join(error))]
    error = next((one for one in causes if not _ECHO.search(one[-1])), causes[0] if causes else None)
    end = own.index(errors[-1][0]) if errors else len(own)
    shown = error[1:][-_MOST_LINES:] if error else own[:end][-_PLAIN_LINES:]
    return Failure(
        node=node,
        lines=[line[:_LONGEST_LINE] for line in shown],
        remedy=remedy_for("\n".join(error or shown), job),
        is_buried=bool(shown) and shown[-1] not in lines[-2:],
        is_echo=not error or bool(_ECHO.search(error[-1])),
    )


def remedy_for(error: str, job: str) -> str | None:
    if missing := re.findall(r"No module named '?(?!farcast\b)(\w[\w.]*)", error):
        package = _PACKAGES.get(top := missing[-1].partition(".")[0], top)
        return f"Add `{package}` to the job's `dependencies`. If it is your own code, see that git does not ignore it."
    return next((remedy.format(job=job) for sign, remedy in _REMEDIES.items() if re.search(sign, error)), None)


def _errors(lines: list[str]) -> list[list[str]]:
    """Returns each traceback with the first line of its message, the latest first."""
    found: list[list[str]] = []
    is_open = False
    for line in lines:
        text = _RANK.sub("", line)
        if text.endswith(_TRACEBACK):
            found.append([line])
            is_open = True
        elif is_open:
            found[-1].append(line)
            is_open = text.startswith(" ")
    return found[::-1]
