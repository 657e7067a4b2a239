"""Fetches uv for the node's platform from the package index, and runs it."""

from __future__ import annotations

import os
import re
import sys

from farcast.runner.environments.cache import tool_key
from farcast.runner.environments.commands import ToolError
from farcast.runner.shared.indexes import LOGIN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from typing import Any

    from farcast.runner.environments.cache import Entry
    from farcast.runner.environments.commands import BuildContext
    from farcast.runner.environments.sources import Sources

_OLDEST, _TESTED = (0, 9), (0, 13)
"""The newest release of the tested series is taken. An index without one gives its newest."""
_PROGRESS = re.compile(r"\s*(Resolved|Downloading|Downloaded|Building|Built|Updating|Prepared|Installed) ")
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"']+)["'][^>]*>""", re.IGNORECASE)


class Uv:
    def __init__(self, context: BuildContext, sources: Sources, *, is_musl: bool, spare: str | None = None) -> None:
        """`spare` is the machine's own uv, for an index that has none."""
        self.context = context
        self.sources = sources
        self.entry: Entry | None = None
        self._platform = _platform(is_musl=is_musl)
        self._key = tool_key("uv", is_musl)
        self._spare = spare
        self._program: str | None = None

    @property
    def program(self) -> str:
        if self._program is None:
            try:
                self.entry = self.context.cache.obtain(self._key, self._fetch, self.context.check)
            except ToolError:
                if not self._spare:
                    raise
            self._program = os.path.join(self.entry.folder, "uv") if self.entry else self._spare or ""
        return self._program

    def run(
        self,
        *arguments: str,
        asked: Mapping[str, str] | None = None,
        variables: Mapping[str, str] | None = None,
        folder: str = "/",
        through: Sequence[str] = (),
        quiet: bool = False,
    ) -> str:
        """`asked` are the index options of the job's files, and `through` is a program that starts uv."""
        cache = self.context.env.get("UV_CACHE_DIR") or self.context.cache.folder("downloads", "uv")
        own = {"UV_CACHE_DIR": cache, "UV_SYSTEM_PYTHON": "0", "UV_PYTHON_DOWNLOADS": "manual", "NO_COLOR": "1"}
        own.update({**self.sources.for_uv(asked), **self.sources.for_network(), **(variables or {})})
        if "no-index" in {**self.sources.settings, **(asked or {})} and arguments[0] == "pip":
            arguments = (*arguments, "--no-index")
        command = [*through, self.program, *arguments]

        def attempt() -> str:
            return self.context.run(command, own, folder=folder, shown=lambda line: not quiet and _PROGRESS.match(line))

        try:
            return attempt()
        except ToolError as error:
            if not re.search(rf"{re.escape(cache)}/(archive|wheels)-", str(error)):
                raise
        self.context.run([self.program, "cache", "clean"], own)  # A purge has taken some of its downloads.
        return attempt()

    def _fetch(self, folder: str) -> dict[str, Any]:
        import http.client

        problems = []
        pages = [url.rstrip("/") + "/uv/" for url in self.sources.index_urls()] + self.sources.link_pages()
        for page in pages:
            try:
                wheels = sorted(self._wheels(page), key=lambda wheel: (wheel[0][:2] == _TESTED, wheel[0]))
                if wheels:
                    self.context.say(f"Fetching uv {'.'.join(map(str, wheels[-1][0]))}")
                    self._unpack(wheels[-1][1], folder)
                    return {}
                problems.append(f"{page} has no uv {_OLDEST[0]}.{_OLDEST[1]} or newer for {os.uname().machine}")
            except (OSError, ValueError, http.client.HTTPException) as error:
                problems.append(f"{page}: {getattr(error, 'reason', error)}")
        said = LOGIN.sub("***", "; ".join(problems)) or "no index is configured"
        raise ToolError(f"uv cannot be fetched ({said}). Name an index that has it in pip.conf or PIP_INDEX_URL")

    def _wheels(self, page: str) -> Iterator[tuple[tuple[int, ...], str]]:
        """Yields the version and address of each release that fits."""
        import gzip
        import html
        import urllib.parse

        if os.path.isdir(local := re.sub(r"^file://", "", page)):
            links = [f"file://{os.path.join(os.path.abspath(local), name)}" for name in os.listdir(local)]
        else:
            with self.sources.open(page) as response:
                data = response.read()
                text = (gzip.decompress(data) if response.headers["Content-Encoding"] == "gzip" else data).decode()
            links = [html.unescape(link[1]) for link in _LINK.finditer(text) if "data-yanked" not in link[0]]
        for link in links:
            match = re.search(rf"\buv-(\d+)\.(\d+)\.(\d+)-py3-none-[\w.]*{self._platform}[\w.]*\.whl", link)
            if match and (version := tuple(map(int, match.groups()))) >= _OLDEST:
                url = urllib.parse.urljoin(page, link)
                login, _, host = urllib.parse.urlsplit(page).netloc.rpartition("@")
                yield version, url.replace(f"://{host}/", f"://{login}@{host}/", 1) if login else url

    def _unpack(self, link: str, folder: str) -> None:
        import hashlib
        import io
        import zipfile

        url, _, published = link.partition("#")
        name = os.path.basename(url)
        with self.sources.open(url) as response:
            parts = []
            while part := response.read(2**20):
                parts.append(part)
                self.context.check()
        data, (algorithm, _, digest) = b"".join(parts), published.partition("=")
        if not digest and not url.startswith("file:"):
            raise ValueError(f"it publishes no digest for {name}")
        if digest and hashlib.new(algorithm, data).hexdigest() != digest.lower():
            raise ValueError(f"{name} does not have the digest that the index publishes, so it was not installed")
        try:
            wheel = zipfile.ZipFile(io.BytesIO(data))
        except zipfile.BadZipFile:
            raise ValueError(f"{name} is no wheel") from None
        for member in wheel.namelist():
            if re.search(r"\.data/scripts/uvx?$", member):
                with open(path := os.path.join(folder, os.path.basename(member)), "wb") as file:
                    file.write(wheel.read(member))
                os.chmod(path, 0o755)


def _platform(*, is_musl: bool) -> str:
    """Returns a pattern for the platform tags of the wheels that run here."""
    system = "macosx" if sys.platform == "darwin" else "musllinux" if is_musl else "manylinux"
    return rf"{system}\w*_{os.uname().machine}"
