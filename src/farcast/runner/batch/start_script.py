"""Writes an allocation's `start`, with a spare runner in case a purge takes the real one while it is queued."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys

from farcast.runner.shared.files import read_file, remove_file, replace_file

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
    sources = _sources(top)
    _keep_spare(top, sources, os.path.join(folder, _SPARE))
    paths = {"python": sys.executable, "top": top, "folder": folder, "root": root}
    script = _SCRIPT.format(count=len(sources), spare=_SPARE, **{name: shlex.quote(one) for name, one in paths.items()})
    replace_file(start := os.path.join(folder, "start"), os.fsencode(script))
    os.chmod(start, 0o700)


def _sources(top: str) -> list[str]:
    parts = (name for name in os.listdir(f"{top}/farcast/runner") if "." not in name and name != "__pycache__")
    folders = ["farcast", "farcast/runner", *(f"farcast/runner/{name}" for name in parts)]
    return [f"{folder}/{name}" for folder in folders for name in os.listdir(f"{top}/{folder}") if name.endswith(".py")]


def _keep_spare(top: str, sources: list[str], path: str) -> None:
    """The archive is made once for each version, and an allocation gets a hard link to it."""
    remove_file(path)
    with contextlib.suppress(OSError):
        os.link(f"{top}/{_SPARE}", path)
        return
    import io
    import zipfile

    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name in sources:
            if (text := read_file(f"{top}/{name}")) is not None:
                archive.writestr(name, text)
    replace_file(path, packed.getvalue())
    with contextlib.suppress(OSError):
        os.link(path, f"{top}/{_SPARE}")
