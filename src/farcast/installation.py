"""The command that adds an extra to this copy of Farcast.

Farcast is on no package index, so no command may ask an index for its name. The installer has recorded where this
copy came from (PEP 610). If that source is gone, the command names the extra's own packages.
"""

import json
import re
import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

_NAME = "farcast"


def command_for_extra(extra: str) -> str | None:
    """None if this copy was never installed, as when its source is only on `PYTHONPATH`."""
    try:
        distribution = metadata.distribution(_NAME)
    except metadata.PackageNotFoundError:
        return None
    return shlex.join(command(extra, distribution, Path(sys.prefix), sys.executable))


def command(extra: str, distribution: metadata.Distribution, prefix: Path, python: str) -> list[str]:
    """For the copy that `distribution` describes, in the environment at `prefix`."""
    if (prefix / "pipx_metadata.json").exists():
        # pipx keeps what is injected when it reinstalls, and a second `install` would forget the first one's extras.
        return ["pipx", "inject", prefix.name, *_packages(distribution, extra)]
    if (receipt := prefix / "uv-receipt.toml").exists():
        # `uv tool install` replaces the environment, so the command has to repeat what is in it.
        tool = tomllib.loads(receipt.read_text())["tool"]
        own, *others = tool["requirements"]
        if source := _source(distribution, sorted({*own.get("extras", ()), extra})):
            options = [word for other in others for word in _uv_with(other)]
            options += ["--python", tool["python"]] if "python" in tool else []
            return ["uv", "tool", "install", *options, *source]
    wanted = _source(distribution, [extra]) or _packages(distribution, extra)
    if (distribution.read_text("INSTALLER") or "").strip() == "uv":
        return ["uv", "pip", "install", "--python", python, *wanted]
    return [python, "-m", "pip", "install", *wanted]


def _source(distribution: metadata.Distribution, extras: list[str]) -> list[str] | None:
    """The installer's arguments for this very copy with these extras, if its source can still be had."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return None
    url, brackets, within = origin["url"], f"[{','.join(extras)}]", origin.get("subdirectory", "")
    address = urlsplit(url)
    path = Path(unquote(address.path))
    if address.scheme == "file" and not path.exists():
        return None
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif address.scheme == "file" and (path.is_dir() or not within):
        editable = ["--editable"] if origin.get("dir_info", {}).get("editable") else []
        return [*editable, f"{path / within}{brackets}"]
    return [f"{_NAME}{brackets} @ {url}" + (f"#subdirectory={within}" if within else "")]


def _packages(distribution: metadata.Distribution, extra: str) -> list[str]:
    lines = (line.partition(";") for line in distribution.requires or ())
    return [package.strip() for package, _, marker in lines if re.search(rf"extra == ['\"]{extra}['\"]", marker)]


def _uv_with(entry: dict[str, str]) -> list[str]:
    """The option that keeps one more package of a tool's receipt."""
    if "editable" in entry:
        return ["--with-editable", entry["editable"]]
    name = entry["name"] + (f"[{','.join(entry['extras'])}]" if entry.get("extras") else "")
    if "git" in entry:
        return ["--with", f"{name} @ git+" + re.sub(r"\?(?:rev|tag|branch)=", "@", entry["git"])]
    place = entry.get("url") or entry.get("path") or entry.get("directory")
    return ["--with", f"{name} @ {place}" if place else name + entry.get("specifier", "")]
