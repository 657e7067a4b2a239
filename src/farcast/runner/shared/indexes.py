"""Reads the settings that a machine already has for package indexes: pip's, uv's and conda's."""

from __future__ import annotations

import os
import re
import sys

from farcast.runner.shared.files import list_folder, read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

LOGIN = re.compile(r"(?<=://)[^/@\s'\"]+(?=@)")
"""The `user:password`, or the token, in an address."""
PLACES = ("index-url", "extra-index-url", "find-links", "no-index")
"""The settings that say where packages come from."""
_SETTINGS = (*PLACES, "trusted-host", "cert", "client-cert", "proxy", "timeout", "default-timeout", "constraint")
_UV_VARIABLES = {
    "UV_INDEX_URL": "index-url",
    "UV_DEFAULT_INDEX": "index-url",
    "UV_EXTRA_INDEX_URL": "extra-index-url",
    "UV_INDEX": "extra-index-url",
    "UV_FIND_LINKS": "find-links",
}


def pip_settings(env: Mapping[str, str]) -> dict[str, str]:
    """Returns what pip would use, by its option's name. Files are read in pip's order, and variables win."""
    found: dict[str, str] = {}
    if files := [path for path in _pip_files(env) if os.path.isfile(path)]:
        import configparser

        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(files, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            raise ValueError(f"pip's settings in {', '.join(files)} cannot be read: {error}") from None
        for section in filter(parser.has_section, ("global", "install")):
            found.update((name.replace("_", "-").lstrip("-"), value) for name, value in parser.items(section))
    found.update((name[4:].lower().replace("_", "-"), value) for name, value in env.items() if name.startswith("PIP_"))
    if found.get("no-index", "").lower() in ("0", "false", "no", "off"):
        del found["no-index"]
    return {name: " ".join(found[name].split()) for name in _SETTINGS if found.get(name, "").strip()}


def uv_settings(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the indexes that uv has been given by itself, under pip's names for them."""
    found: dict[str, str] = {}
    files = ["/etc/uv/uv.toml", f"{_config_home(env)}/uv/uv.toml"]
    for path in [env["UV_CONFIG_FILE"]] if env.get("UV_CONFIG_FILE") else files:
        # A node's Python may be older than `tomllib`, and only the addresses are needed to fetch uv itself.
        for table in re.split(r"(?m)^(?=\[)", _text(path)):
            if match := re.search(r"""(?m)^\s*(index-url|url)\s*=\s*["']([^"']+)""", table):
                is_default = match[1] == "index-url" or re.search(r"(?m)^\s*default\s*=\s*true", table)
                if not re.search(r"(?m)^\s*explicit\s*=\s*true", table):
                    found["index-url" if is_default else "extra-index-url"] = match[2]
    for variable, name in _UV_VARIABLES.items():
        if env.get(variable):
            found[name] = re.sub(r"(?<!\S)[\w.-]+=(?=\w+://)", "", env[variable].replace(",", " "))
    return found


def condarc_texts(env: Mapping[str, str]) -> list[str]:
    """Returns conda's configuration files in its order, where a later one wins."""
    roots = [os.path.dirname(os.path.dirname(env["CONDA_EXE"]))] if env.get("CONDA_EXE") else []
    folders = ["/etc/conda", "/var/lib/conda", *roots, f"{_config_home(env)}/conda", f"{_home(env)}/.conda"]
    paths = []
    for folder in folders:
        paths += [f"{folder}/.condarc", f"{folder}/condarc"]
        paths += [f"{folder}/condarc.d/{name}" for name in sorted(list_folder(f"{folder}/condarc.d"))]
    paths += [f"{_home(env)}/.condarc", f"{_home(env)}/.mambarc", env.get("CONDARC", "")]
    return [text for path in paths if (text := _text(path))]


def logins_in(text: str) -> list[str]:
    """Returns the passwords and tokens of the addresses in `text`, to be masked."""
    secrets = (login.partition(":")[2] or login for login in LOGIN.findall(text) if "${" not in login)
    return [secret for secret in secrets if secret not in ("git", "***")]


def _pip_files(env: Mapping[str, str]) -> list[str]:
    own = env.get("PIP_CONFIG_FILE", "")
    if own == os.devnull:
        return []
    files = [f"{folder}/pip/pip.conf" for folder in (env.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    files.append("/etc/pip.conf")
    if not os.path.exists(own):
        files += [f"{_home(env)}/.pip/pip.conf", f"{_config_home(env)}/pip/pip.conf"]
        if sys.platform == "darwin":
            files.append(f"{_home(env)}/Library/Application Support/pip/pip.conf")
    return [*files, *(f"{env[name]}/pip.conf" for name in ("CONDA_PREFIX", "VIRTUAL_ENV") if env.get(name)), own]


def _home(env: Mapping[str, str]) -> str:
    return env.get("HOME") or os.path.expanduser("~")


def _config_home(env: Mapping[str, str]) -> str:
    return env.get("XDG_CONFIG_HOME") or f"{_home(env)}/.config"


def _text(path: str) -> str:
    return (read_file(path) or b"").decode("utf-8-sig", "replace") if os.access(path, os.R_OK) else ""
