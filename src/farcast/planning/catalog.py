"""Fetches each cloud's prices on first use, and caches their index. Without a network, a stale one is used."""

import os
import time
import zlib
from collections.abc import Callable, Iterable

import msgspec

from farcast.model.errors import FarcastError, InputError, UnreachableError
from farcast.planning.shapes import Shape, indexed
from farcast.runner.shared.files import replace_file

PUBLIC = "https://raw.githubusercontent.com/skypilot-org/skypilot-catalog/master/catalogs/v8"
_FORMAT = 2
_FRESH_FOR = 7 * 3600
_ASK_AGAIN = 600
_TIMEOUT = 20


class Prices(msgspec.Struct, frozen=True):
    shapes: list[Shape]
    fetched: float
    stamp: str = ""
    """The size and modification time of the local file that it was made from."""
    asked: float = 0
    """When a fetch last failed."""
    raised: list[tuple[str, str]] = []
    """Each GPU and region whose on-demand price is only an upper bound."""


class Catalog:
    def __init__(self, folder: str, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._source = (os.environ.get("FARCAST_CATALOG") or PUBLIC).rstrip("/").removeprefix("file://")
        self._remote = self._source.startswith(("http://", "https://"))
        if not self._remote:
            self._source = os.path.abspath(os.path.expanduser(self._source))
            if not os.path.isdir(self._source):
                raise InputError(f"FARCAST_CATALOG names {self._source}, which is no folder. Correct or unset it.")
            if os.path.isdir(nested := os.path.join(self._source, "catalogs", "v8")):
                self._source = nested

    def load(self, clouds: Iterable[str], *, refresh: bool = False) -> dict[str, Prices]:
        """Returns each cloud's prices.

        One whose prices cannot be had is left out with a warning, unless none is left.
        """
        found, problems = {}, []
        for cloud in clouds:
            try:
                if prices := self._prices(cloud, refresh):
                    found[cloud] = prices
            except UnreachableError as error:
                problems.append(f"there are no prices for {cloud}: {error}.")
        if problems and not found:
            raise UnreachableError(f"{problems[0]} Go online once, or set FARCAST_CATALOG to a copy of the catalog.")
        for problem in problems:
            self._warn(problem)
        return found

    def _prices(self, cloud: str, refresh: bool) -> Prices | None:
        retail = cloud == "azure" and (self._source == PUBLIC or "FARCAST_AZURE_PRICES" in os.environ)
        source = f"{self._source}/{cloud}/vms.csv"
        key = zlib.crc32(os.fsencode(f"{source} {retail}"))
        path = os.path.join(self._folder, f"{cloud}-{key:08x}.v{_FORMAT}")
        kept, now = _read(path), time.time()
        if not (self._remote or retail):
            if not os.path.isfile(source):
                return None
            status = os.stat(source)
            stamp = f"{status.st_size} {status.st_mtime_ns}"
            if kept and kept.stamp == stamp:
                return kept
            with open(source, "rb") as file:
                return _write(path, _index(cloud, file.read(), source, status.st_mtime, stamp))
        if kept and not refresh and (0 <= now - kept.fetched < _FRESH_FOR or 0 <= now - kept.asked < _ASK_AGAIN):
            return kept
        try:
            return _write(path, Prices(_retail(), now) if retail else _index(cloud, _fetch(source), source, now))
        except FarcastError as error:
            if kept is None:
                raise UnreachableError(str(error).rstrip(".")) from None
            self._warn(f"using the old prices of {cloud}: {str(error).rstrip('.')}.")
            return _write(path, msgspec.structs.replace(kept, asked=now))


def _index(cloud: str, data: bytes, source: str, fetched: float, stamp: str = "") -> Prices:
    from farcast.planning import rows

    found, raised = rows.read(cloud, data, source)
    return Prices(indexed(found), fetched, stamp, raised=raised)


def _retail() -> list[Shape]:
    from farcast.planning import azure

    try:
        return indexed(azure.rows(_fetch))
    except (ValueError, KeyError, TypeError):
        raise UnreachableError("Azure's Retail Prices API gave something that is no price list") from None


def _fetch(url: str) -> bytes:
    import gzip
    import http.client
    import urllib.request

    try:
        request = urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})
        with urllib.request.urlopen(request, timeout=_TIMEOUT) as answer:
            data: bytes = answer.read()
            return gzip.decompress(data) if answer.headers["Content-Encoding"] == "gzip" else data
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise UnreachableError(f"cannot fetch {url.partition('?')[0]} ({getattr(error, 'reason', error)})") from None


def _read(path: str) -> Prices | None:
    try:
        with open(path, "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=Prices)
    except (OSError, msgspec.DecodeError):
        return None


def _write(path: str, prices: Prices) -> Prices:
    replace_file(path, msgspec.msgpack.encode(prices))
    return prices
