"""A package index and a conda channel, which serve what `mirror.py` has fetched and the wheels that a test makes."""

import base64
import hashlib
import io
import json
import re
import zipfile

from lab import TOOLS
from lab.hosts import INDEX_ADDRESS
from lab.web import Server

PORT = 8080
URL = f"http://{INDEX_ADDRESS}:{PORT}"
"""The lab's own index, which `/etc/pip.conf` and `/etc/conda/.condarc` name."""
WHEELS, CHANNEL = TOOLS / "wheels", TOOLS / "channel"


def site_settings():
    return {
        "/etc/pip.conf": f"[global]\nindex-url = {URL}/simple\ntrusted-host = {INDEX_ADDRESS}\n",
        "/etc/conda/.condarc": f"channel_alias: {URL}/conda\nchannels: [conda-forge]\n",
    }


def wheel(name, version, *requires, python=None, script=None):
    """The file name and content of a package whose module knows its `VERSION`. `script` is a program's Python text."""
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {other}" for other in requires] + ([f"Requires-Python: {python}"] if python else [])
    files = {
        f"{name}/__init__.py": f"VERSION = {version!r}\n\ndef main():\n    {script or 'pass'}\n",
        f"{name}/data.txt": "data\n",
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: lab\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{name}-{version}-py3-none-any.whl", data.getvalue()


class Index(Server):
    """`url`/simple is the index, and `url`/conda/conda-forge the channel. Without `mirror` it starts empty."""

    def __init__(self, *, address=INDEX_ADDRESS, login=None, mirror=True, **options):
        self.login = login
        """`user:password`."""
        self.downloads = []
        """The address that asked, and the file's name."""
        self.on_download = lambda name: None
        listed = WHEELS / "digests.json"
        self.digests = json.loads(listed.read_text()) if mirror and listed.exists() else {}
        self._own = {}
        super().__init__(address, **options)
        self.simple = f"{self.url}/simple"
        self.variables = {"PIP_INDEX_URL": self.simple}

    def add(self, *arguments, **options):
        """Publishes a `wheel`."""
        name, self._own[name] = wheel(*arguments, **options)
        self.digests[name] = hashlib.sha256(self._own[name]).hexdigest()

    def count(self, project):
        return sum(name.startswith(f"{project}-") for _, name in self.downloads)

    def answer(self, request):
        given = base64.b64decode((request.headers["Authorization"] or "").removeprefix("Basic ")).decode()
        if self.login and given != self.login:
            return 401, {"WWW-Authenticate": 'Basic realm="index"'}, b""
        kind, _, rest = request.path.replace("%2B", "+").strip("/").partition("/")
        if kind == "simple":
            return self._page(rest)
        if kind == "files" and rest.removesuffix(".metadata") in self.digests:
            return 200, {"Cache-Control": "max-age=365000000, immutable"}, self._file(rest, request)
        if kind == "conda" and ".." not in rest and (path := CHANNEL / rest.removeprefix("conda-forge/")).is_file():
            self.downloads.append((request.client_address[0], path.name))
            return 200, {}, path.read_bytes()
        return 404, {}, b""

    def _page(self, project):
        names = [name for name in self.digests if re.sub(r"[_.]+", "-", name.partition("-")[0]).lower() == project]
        links = (
            f'<a href="../../files/{name}#sha256={self.digests[name]}" data-core-metadata="true">{name}</a><br>'
            for name in names
        )
        page = f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>".encode()
        return 200 if names else 404, {"Content-Type": "text/html"}, page

    def _file(self, asked, request):
        name = asked.removesuffix(".metadata")
        if name != asked:
            with zipfile.ZipFile(io.BytesIO(self._own[name]) if name in self._own else WHEELS / name) as archive:
                return archive.read(next(n for n in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n)))
        self.downloads.append((request.client_address[0], name))
        self.on_download(name)
        return self._own.get(name) or (WHEELS / name).read_bytes()
