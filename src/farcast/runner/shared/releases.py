"""Finds an rclone that is recent enough, and installs the pinned release where there is none."""

from __future__ import annotations

import os
import re

from farcast.runner.shared import programs
from farcast.runner.shared.files import private_folder, read_file, remove_file, replace_file, temporary_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.protocol.spec import Release

VERSION = "1.75.1"
OLDEST = (1, 63)
"""The first rclone that downloads under a temporary name, and so never changes a file that a job has open."""
OFFICIAL: Release = {
    "url": f"https://downloads.rclone.org/v{VERSION}/rclone-v{VERSION}-{{platform}}.zip",
    "sha256": {
        "linux-amd64": "982b5aa772841168f8e380f139e9e787b2a105403e32b94da8676a0e1c0a13ab",
        "linux-arm64": "03f2504174034b6d004152ed7369251c9a9ec1f7e0836eda420f5c7a5ec0dff9",
        "osx-amd64": "29253d0288b8fbbac46baad6e5f6add6cb01d462c79f10805bbd4631c4cdf82c",
        "osx-arm64": "c61d7a371c62bcbbe882c3423aa4b8bf63485c248dd0f692997b8f0c3f6d0c6f",
    },
}


class ReleaseError(Exception):
    pass


def platform() -> str:
    system, machine = os.uname().sysname.lower(), os.uname().machine
    return f"{system.replace('darwin', 'osx')}-{({'x86_64': 'amd64', 'aarch64': 'arm64'}).get(machine, machine)}"


def find(tools: str) -> str | None:
    """Finds the machine's own rclone, or else the one in the folder `tools`."""
    for folder in os.environ.get("PATH", os.defpath).split(os.pathsep):
        program = os.path.join(folder, "rclone")
        if os.path.isabs(program) and os.access(program, os.X_OK) and _is_recent(program, tools):
            return program
    return _installed(tools) if os.path.exists(_installed(tools)) else None


def obtain(tools: str, release: Release, check: Callable[[], None] | None = None) -> str:
    if found := find(tools):
        return found
    archive = download(tools, release, platform(), check)
    try:
        return install(tools, archive, release)
    finally:
        remove_file(archive)


def download(tools: str, release: Release, wanted: str, check: Callable[[], None] | None = None) -> str:
    """The path of a new file with the archive for the platform `wanted`. The caller removes it."""
    import http.client
    import urllib.request

    if wanted not in release["sha256"]:
        raise ReleaseError(f"Farcast knows no release of rclone for {wanted}")
    url, path = release["url"].replace("{platform}", wanted), temporary_name(f"{private_folder(tools)}/rclone.zip")
    try:
        with urllib.request.urlopen(url, timeout=10) as response, open(path, "wb") as file:
            while data := response.read(2**20):
                file.write(data)
                if check:
                    check()
        _verify(path, release["sha256"][wanted], url)
    except BaseException as error:
        remove_file(path)
        if isinstance(error, (OSError, ValueError, http.client.HTTPException)):
            raise ReleaseError(f"cannot download {url}: {getattr(error, 'reason', error)}") from None
        raise
    return path


def install(tools: str, archive: str, release: Release) -> str:
    import shutil
    import zipfile

    _verify(archive, release["sha256"].get(platform(), ""), "the archive of rclone")
    temporary = temporary_name(_installed(tools))
    try:
        with zipfile.ZipFile(archive) as packed:
            name = next(name for name in packed.namelist() if os.path.basename(name) == "rclone")
            with packed.open(name) as source, open(temporary, "wb") as target:
                shutil.copyfileobj(source, target, 2**20)
        os.chmod(temporary, 0o700)
        os.replace(temporary, _installed(tools))
    except (zipfile.BadZipFile, StopIteration):
        raise ReleaseError("the archive is no zip file with `rclone` in it") from None
    finally:
        remove_file(temporary)
    return _installed(tools)


def _installed(tools: str) -> str:
    return os.path.join(tools, f"rclone-{VERSION}-{platform()}")


def _verify(path: str, expected: str, what: str) -> None:
    import hashlib

    state = hashlib.sha256()
    with open(path, "rb") as file:
        while data := file.read(2**20):
            state.update(data)
    if state.hexdigest() != expected.lower():
        raise ReleaseError(f"{what} does not have the pinned checksum, so it was not installed")


def _is_recent(program: str, tools: str) -> bool:
    """Whether this rclone is recent enough. Asking takes a tenth of a second, so the answer is cached."""
    status, known = os.stat(program), os.path.join(tools, "own-rclone")
    stamp = os.fsencode(f"{program} {status.st_size} {status.st_mtime_ns} {OLDEST}")
    if read_file(known) == stamp:
        return True
    version = re.match(r"rclone v(\d+)\.(\d+)", programs.run([program, "version", "--config="], seconds=30).output)
    if not version or (int(version[1]), int(version[2])) < OLDEST:
        return False
    private_folder(tools)
    replace_file(known, stamp)
    return True
