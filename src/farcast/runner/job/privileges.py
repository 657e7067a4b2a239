"""Root's rights on a machine that Farcast has rented, whose boot script allows `sudo`. No other machine gets here."""

from __future__ import annotations

import os
import re
import shlex

from farcast.runner.protocol.manifest import ITSELF
from farcast.runner.resources.processes import which
from farcast.runner.shared import programs
from farcast.runner.storage.inputs import outside_path
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import Root

_NAMED_LIKE_A_FILE = re.compile(r"[^/.]\.[A-Za-z][A-Za-z0-9]*$")
_OWNER = f"{os.getuid()}:{os.getgid()}"


def as_root(command: Sequence[str], env: dict[str, str]) -> tuple[list[str], int]:
    """Returns what to start, and its input. sudo would drop some variables, and its arguments are public."""
    lines = [f"export {name}={shlex.quote(value)}" for name, value in env.items() if name.isidentifier()]
    script = "\n".join([*lines, f"exec {shlex.join(command)} </dev/null", ""])
    return [_sudo(), "-n", "sh", "-s"], programs.piped(os.fsencode(script))


def hand_back(paths: Sequence[str]) -> None:
    """Gives the login user what root has written there. A mounted bucket is left alone."""
    existing = [path for path in paths if os.path.exists(path)]
    programs.run([_sudo(), "-n", "find", *existing, "-xdev", "-uid", "0", "-exec", "chown", "-h", _OWNER, "{}", "+"])


def open_paths(root: Root, spec: Spec) -> None:
    """Lets the login user write where the job's inputs and outputs lie, such as `/data`."""
    is_file = {one["path"]: ITSELF in (root.objects.manifest(one["snapshot"]) or {}) for one in spec["inputs"]}
    for given in (*spec["outputs"], *(one["path"] for one in spec["remote_inputs"])):
        is_file[given] = bool(_NAMED_LIKE_A_FILE.search(given))
    for given in is_file:
        if (path := outside_path(given)) is None:
            continue
        folder = nearest = os.path.dirname(path) if is_file[given] else path
        while not os.path.exists(nearest):
            nearest = os.path.dirname(nearest)
        if not os.access(nearest, os.W_OK):
            # A folder that exists keeps its owner, whom the system's own programs may check.
            script = 'chgrp "$2" "$1" && chmod g+rwx "$1"' if nearest == folder else 'mkdir -p "$1" && chown "$3" "$1"'
            done = programs.run([_sudo(), "-n", "sh", "-c", script, "sh", folder, str(os.getgid()), _OWNER])
            if not done.ok:
                raise NodeError(f"cannot make {folder} writable: {done.complaint}. Choose another path for `{given}`")


def _sudo() -> str:
    if (program := which("sudo")) is None:
        raise NodeError("this machine's image has no `sudo`. Choose another `resources.image_id`")
    return program
