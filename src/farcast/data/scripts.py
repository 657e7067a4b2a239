"""Reads what a job's shell scripts need of a Python environment: the tools they call, and the packages they install.

Installs at the very start of a script can be made once for all jobs, ahead of time. The script still runs, and finds
them done. So this may miss an install, but it never takes one whose meaning the lines before it could change.
"""

import re
import shlex
from collections.abc import Iterator

_PROGRAMS = {
    "python": r"\bpython[\d.]*\b|\.py\b",
    "pip": r"\bpip3?\b|\bmake\b|\bsetup\.py\b",
    "uv": r"\buvx?\b",
    "conda": r"\b(conda|mamba) +(activate|create|install|env|run|info|config|shell|update|list)\b|source +activate\b",
    "venv": r"-m +(venv|ensurepip)\b",
}
_INSTALL = r"(?:(?:python3? -m )?pip3?|uv pip) install (.*)"
_HARMLESS = r"(echo|printf|set|mkdir|nvidia-smi|pwd|ls|hostname|true|(sudo )?apt(-get)?)\b[^`()]*"
_CHANGES_PACKAGES = r"(site|dist)-packages|\bpatch\b|__file__|__path__|\bpip3? uninstall"
_WITHOUT_EFFECT = r"-[Uqv]+|--(upgrade|quiet|verbose|system|user|no-cache|no-cache-dir|break-system-packages)"
_WITH_A_VALUE = r"(-[rceif]|--(?:requirement|constraint|editable|(?:extra-)?index-url|find-links))(?:=(.+))?"


def programs_in(text: str) -> list[str]:
    code = re.sub(r"(?m)(^|\s)#.*", "", text) if "#" in text else text
    return [name for name, pattern in _PROGRAMS.items() if re.search(pattern, code)]


def files_called(text: str) -> list[str]:
    """Returns the paths of the shell scripts that a script mentions, without any variable before them."""
    return [re.sub(r"^(\$\{?\w+\}?/|\./)", "", path) for path in re.findall(r"[\w$./{}-]+\.(?:sh|bash)\b", text)]


def leading_installs(script: str) -> Iterator[str]:
    """Yields, as lines of a requirements file, what the script installs before it does anything else."""
    if re.search(_CHANGES_PACKAGES, script):
        return
    for line in re.sub(r"(?m)(^|\s)#.*", "", script.replace("\\\n", " ")).splitlines():
        for command in filter(None, (" ".join(part.split()).strip("{} ") for part in _commands(line))):
            if match := re.fullmatch(_INSTALL, command):
                if (found := _requirements(match[1])) is None:
                    return
                yield from found
            elif not re.fullmatch(_HARMLESS, command):
                return


def _commands(line: str) -> list[str]:
    """A variable's closing brace is kept from being taken for that of a group."""
    return [re.sub(r"(\$\{\w+\})\s*$", r"\1''", part) for part in line.split("&&")]


def _requirements(arguments: str) -> list[str] | None:
    """Returns None for a command that the shell has a part in, or that has an option with an unknown effect."""
    unquoted = re.sub(r"'[^']*'|\"[^\"$`]*\"|\$\{FARCAST_INDEX_LOGIN\w*\}", "", arguments)
    if re.search(r"[$`|;&<>(*~]", unquoted.replace("~=", "")):
        return None
    try:
        words = iter(shlex.split(arguments))
    except ValueError:
        return None
    found = []
    for word in words:
        if option := re.fullmatch(_WITH_A_VALUE, word):
            found.append(f"{option[1]} {option[2] or next(words, '')}")
        elif word.startswith("-") and not re.fullmatch(_WITHOUT_EFFECT, word):
            return None
        elif not word.startswith("-"):
            found.append(word)
    return found
