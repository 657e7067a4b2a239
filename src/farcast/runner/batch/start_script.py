"""Writes an allocation's `start`, with a spare runner in case a purge takes the real one while it is queued."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys

from farcast.runner.shared.files import list_folder, read_file, remove_file, replace_file

_SPARE = "runner.zip"
# This needs bash, since dash would drop the functions that a site exports, such as `module`.
_SCRIPT = """#!/bin/bash
python={python}
[ -x "$python" ] || python=python3
top={top} folder={folder}
sources=("$top"/farcast/*.py "$top"/farcast/runner/*.py "$top"/farcast/runner/*/*.py)
if [ ${{#sources[@]}} -lt {count} ] || [ ! -e "${{sources[0]}}" ]; then
  top=$folder/runner-$(uname -n)
  until "$python" -I -S -m zipfile -e "$folder/{spare}" "$top" 2>/dev/null; do  # The disk may be full for a moment.
    [ $SECONDS -lt 60 ] || {{ echo "farcast: the runner was purged, and cannot be unpacked in $folder" >&2; exit 1; }}
    sleep 1
  done
fi
exec "$python" -I -S -X utf8 "$top/farcast/runner/batch/entry.py" {root} "$folder" "$@"
"""


def write(root: str, folder: str) -> None:
    top = os.path.abspath(os.path.join(__file__, "..", "..", "..", ".."))
    count = vars(sys.modules["farcast"]).get("SOURCES") or len(_sources(top))  # A checkout has no such number.
    _keep_spare(top, count, os.path.join(folder, _SPARE))
    paths = {"python": sys.executable, "top": top, "folder": folder, "root": root}
    script = _SCRIPT.format(count=count, spare=_SPARE, **{name: shlex.quote(one) for name, one in paths.items()})
    replace_file(start := os.path.join(folder, "start"), os.fsencode(script))
    os.chmod(start, 0o700)


def _sources(top: str) -> list[str]:
    parts = (name for name in list_folder(f"{top}/farcast/runner") if "." not in name and name != "__pycache__")
    folders = ["farcast", "farcast/runner", *(f"farcast/runner/{name}" for name in parts)]
    return [f"{folder}/{name}" for folder in folders for name in list_folder(f"{top}/{folder}") if name.endswith(".py")]


def _keep_spare(top: str, count: int, path: str) -> None:
    """The archive is made once for each version, and an allocation gets a hard link to it.

    If a purge has come first, this raises what an import would, and the client's next connection sends the runner.
    """
    remove_file(path)
    with contextlib.suppress(OSError):
        os.link(f"{top}/{_SPARE}", path)
        return
    import io
    import zipfile

    texts = {name: text for name in _sources(top) if (text := read_file(f"{top}/{name}")) is not None}
    if len(texts) < count:
        raise ModuleNotFoundError("a purge has taken files of the runner", name="farcast.runner")
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in texts.items():
            archive.writestr(name, text)
    replace_file(path, packed.getvalue())
    with contextlib.suppress(OSError):
        os.link(path, f"{top}/{_SPARE}")
