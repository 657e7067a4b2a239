"""Writes the files that `cp` takes from a job. They land under the destination, whatever the node calls them."""

import os
from collections.abc import Iterable, Sequence

from farcast.data.merging import OutputFile
from farcast.model.errors import InfrastructureError
from farcast.runner.protocol.wire import write_all
from farcast.runner.shared.files import remove_file, temporary_name


class Copy:
    def __init__(self, destination: str, name: str, files: Sequence[OutputFile]) -> None:
        """As with `cp -r`, the copy gets its `name` in a destination that is a folder. The top's own name is empty."""
        is_folder = os.path.isdir(destination) or destination.endswith("/")
        self.top = os.path.realpath(os.path.join(destination, name) if is_folder else destination)
        for file in files:
            if file.name and ("\0" in file.name or {"", ".", ".."} & set(file.name.split("/"))):
                raise InfrastructureError(f"the node listed {file.name!r}, which lies outside the copy. Refused.")
        self._files = files

    def write(self, file: OutputFile, parts: Iterable[bytes | memoryview]) -> None:
        """A file appears only once it is whole."""
        fresh = temporary_name(os.path.join(os.path.dirname(path := self._path(file)), ".farcast"))
        descriptor = os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL, file.mode & 0o777 | 0o600)
        try:
            for part in parts:
                write_all(descriptor, part)
            os.utime(descriptor, ns=(file.mtime, file.mtime))
            os.replace(fresh, path)
        finally:
            os.close(descriptor)
            remove_file(fresh)

    def finish(self) -> None:
        """Makes the empty folders, and then the links, so that nothing is written through one."""
        for file in sorted(self._files, key=lambda file: file.link is not None):
            if file.is_folder:
                os.makedirs(self._path(file), exist_ok=True)
            elif file.link is not None:
                remove_file(path := self._path(file))
                os.symlink(file.link, path)

    def _path(self, file: OutputFile) -> str:
        path = f"{self.top}/{file.name}" if file.name else self.top
        if os.path.realpath(parent := os.path.dirname(path)) != parent:
            raise InfrastructureError(f"{parent} is a link, and {file.name} would leave the copy through it. Move it.")
        os.makedirs(parent, exist_ok=True)
        return path
