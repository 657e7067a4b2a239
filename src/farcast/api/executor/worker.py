"""Makes an executor's calls on a node, which needs the client's version of Python, but no Farcast.

It travels with `calls.json`, the pickles that those name, and the client's own cloudpickle.
"""

from __future__ import annotations

import base64
import json
import os
import pickle
import runpy
import sys
import traceback
from typing import Any

RESULT = ".farcast-result"
"""In a trial's folder: a pickle of three things, which are the value's pickle, a traceback or None, and its `repr`."""


def main() -> None:
    bundle = os.path.dirname(os.path.abspath(__file__))
    with open(os.path.join(bundle, "calls.json")) as file:
        request = json.load(file)
    if (wanted := tuple(request["python"])) != sys.version_info[:2]:
        sys.exit(f"farcast: the calls need Python {wanted[0]}.{wanted[1]}, and `setup` has put another on the PATH.")
    import cloudpickle  # The one beside this file.

    os.chdir(request["cwd"])
    sys.path[:1] = map(os.path.abspath, request["path"])
    for number in runpy.run_path(os.path.join(bundle, "resident.py"))["each_trial"]():
        try:
            function, names, *arguments = (_load(bundle, part) for part in request["calls"][number])
            split = len(arguments) - len(names)
            value = function(*arguments[:split], **dict(zip(names, arguments[split:])))  # noqa: B905
            result: tuple[bytes | None, str | None, str] = (cloudpickle.dumps(value), None, "")
        except BaseException as error:
            result = _failure(error, cloudpickle)
        if os.environ["FARCAST_NODE_RANK"] == "0":
            with open(os.path.join(os.environ["FARCAST_OUTPUT_DIR"], RESULT), "wb") as kept:
                pickle.dump(result, kept)
        if result[1]:
            sys.exit(result[1].rstrip())


def _load(bundle: str, part: str) -> Any:
    """A large pickle is a file, and a small one is spelled out."""
    if not part.startswith("@"):
        return pickle.loads(base64.b64decode(part))
    with open(os.path.join(bundle, "pickles", part[1:]), "rb") as file:
        return pickle.load(file)


def _failure(error: BaseException, cloudpickle: Any) -> tuple[bytes | None, str, str]:
    frames = error.__traceback__ and error.__traceback__.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    try:
        return cloudpickle.dumps(error), trace, repr(error)
    except Exception:  # Pickling may raise anything.
        return None, trace, repr(error)


if __name__ == "__main__":
    main()
