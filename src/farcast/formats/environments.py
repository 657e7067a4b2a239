"""Finds the lines of a job's environment keys, and takes logins out of the URLs of package indexes."""

import re

from farcast.formats.tree import Node, Report

_LOGIN_SECRET = "FARCAST_INDEX_LOGIN"
_INDEX_VARIABLE = r"(PIP|UV|CONDA)_\w+"
_AFTER_OPTION = (
    r"((?:(?<!\S)(?:-i|-f|--(?:extra-)?index(?:-url)?|--default-index|--find-links)[=\s]+|\b(?:PIP|UV)_\w+=)"
    r"(['\"]?)https?://)([^/@\s'\"$]+)@"
)
_LOGIN = r"://[^/@\s$]+@"


def places_in(root: Node, file: str) -> dict[str, str]:
    """Returns `file:line` for each of `dependencies` by its text, and for `python`, `setup` and `run` by their keys."""
    listed = root.get("dependencies")
    items = listed.as_list() if listed else []
    nodes = {_without_login(str(item.value)): item for item in items}
    nodes |= {key: node for key in ("python", "setup", "run") if (node := root.get(key))}
    return {key: f"{node.via[0] if node.via else file}:{node.line}" for key, node in nodes.items() if node.line}


def _without_login(text: str) -> str:
    return re.sub(_AFTER_OPTION, rf"\1${{{_LOGIN_SECRET}}}@", text) if "@" in text else text


def without_index_logins(root: Node, report: Report) -> Node:
    """Turns each login in the address of a package index into a secret of the job."""
    assert isinstance(root.value, dict)
    secrets: dict[str, str] = {}

    def in_text(node: Node, text: str, *, is_script: bool) -> Node:
        def reference(match: re.Match[str]) -> str:
            known = next((name for name, login in secrets.items() if login == match[3]), None)
            name = known or _LOGIN_SECRET + (f"_{len(secrets) + 1}" if secrets else "")
            secrets[name] = match[3]
            leaves_quotes = is_script and match[2] == "'"
            return f"{match[1]}'\"${{{name}}}\"'@" if leaves_quotes else f"{match[1]}${{{name}}}@"

        return node.holding(re.sub(_AFTER_OPTION, reference, text)) if "@" in text and re.search(_LOGIN, text) else node

    changes = {}
    if listed := root.get("dependencies"):
        changes["dependencies"] = listed.with_scalars(lambda node, text: in_text(node, text, is_script=False))
    for key in ("setup", "prepare", "run"):
        if (script := root.get(key)) and isinstance(script.value, str):
            changes[key] = in_text(script, script.value, is_script=True)
    if (env := root.get("env")) and isinstance(env.value, dict):
        whole = {name: str(node.value) for name, node in env.value.items() if re.fullmatch(_INDEX_VARIABLE, name)}
        whole = {name: text for name, text in whole.items() if re.search(_LOGIN, text)}
        changes["env"] = env.without(*whole)
        secrets |= whole
    if not secrets:
        return root
    report.secret_values |= secrets
    named = root.get("secrets")
    names = named.as_list() if named else []
    return root.holding(root.value | changes | {"secrets": Node([*names, *map(Node, secrets)])})
