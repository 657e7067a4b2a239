"""Turns a job's requirements into uv's input, and uv's complaints back into the lines that caused them."""

from __future__ import annotations

import os
import re

from farcast.runner.shared.files import read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from farcast.runner.protocol.environments import Line

_OPTION = re.compile(r"(-i|-f|--index-url|--extra-index-url|--find-links|--trusted-host|--no-index)(?:[=\s]+(\S+))?$")
_LONG_NAMES = {"-i": "index-url", "-f": "find-links"}
_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:$|[\[=<>!~;@( ])")
_DECORATION = re.compile(r"(?m)[\u00d7\u2500-\u257f\u25b6]|^\s*error:|^Using C?Python .*")
_LONGEST_CAUSE = 900


def with_logins(lines: Sequence[Line], source: str, files: Iterable[str]) -> list[str]:
    """Returns the lines' text with the logins put back. They were left out of the job's record."""
    texts = [line["text"] for line in lines]
    if any("://***@" in text for text in texts):
        written = b"\n".join(read_file(os.path.join(source, name)) or b"" for name in files).decode(errors="replace")
        for login, place in re.findall(r"://([^/@\s'\"]+)@([^\s'\"]+)", written):
            texts = [text.replace(f"://***@{place}", f"://{login}@{place}") for text in texts]
    return texts


def split_options(texts: Sequence[str], source: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Returns the requirements, and the index options by pip's names. uv would let its variables override those."""
    requirements = []
    options: dict[str, str] = {}
    for text in texts:
        if not (match := _OPTION.match(text)):
            requirements.append(text)
            continue
        name = _LONG_NAMES.get(match[1], match[1].lstrip("-"))
        value = re.sub(r"\$\{(\w+)\}", lambda variable: env.get(variable[1], ""), match[2] or "true")
        if name == "find-links" and "://" not in value:
            value = os.path.join(source, os.path.expanduser(value))
        options[name] = value if name == "index-url" else f"{options.get(name, '')} {value}".strip()
    return requirements, options


def pinned(packages: Mapping[str, str]) -> list[str]:
    return [f"{name}{' ' if version.startswith('@') else '=='}{version}" for name, version in packages.items()]


def name_of(text: str) -> str | None:
    match = _NAME.match(text.rpartition("::")[2])
    return re.sub(r"[-_.]+", "-", match[1]).lower() if match else None


def explain(complaint: str, lines: Sequence[Line], tool: str) -> str:
    """Returns one sentence with the tool's own cause, after the lines whose packages it names."""
    cause = re.sub(r"\n\s*(cause|Caused by):", ":", complaint)
    cause = " ".join(_DECORATION.sub(" ", cause).split())
    words = {re.sub(r"[-_.]+", "-", word).lower() for word in re.findall(r"[\w-]+(?:\.[A-Za-z][\w-]*)*", cause)}
    blamed = [line for line in lines if name_of(line["text"]) in words]
    blamed = blamed or [line for line in lines if (last := line["text"].split()[-1].rstrip("/")) in cause and last[1:]]
    if len(cause) > _LONGEST_CAUSE:
        cause = f"{cause[: _LONGEST_CAUSE // 3]} ... {cause[-2 * _LONGEST_CAUSE // 3 :]}"
    if blamed:
        asked = " and ".join(f"`{line['text'].partition(' --')[0]}` ({line['place']})" for line in blamed[:3])
    else:
        files = " and ".join(dict.fromkeys(re.sub(r":\d+$", "", line["place"]) for line in lines))
        asked = f"the packages of {files}" if files else "the packages"
    return f"{tool} could not install {asked}: {cause.rstrip('.')}"
