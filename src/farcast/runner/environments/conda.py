"""Makes conda environments with rattler, which uv fetches. They are self-contained, so the node builds them."""

from __future__ import annotations

import json
import os
import re
import sys

from farcast.runner.environments.cache import tool_key
from farcast.runner.environments.commands import ToolError
from farcast.runner.environments.sources import Sources
from farcast.runner.environments.uv import Uv
from farcast.runner.shared import indexes
from farcast.runner.shared.files import Lock, list_folder, remove_tree
from farcast.runner.storage.root import read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

_RATTLER = ("py-rattler==0.25.0", "pyyaml")
"""That is the last release for Python 3.8, which a node may have."""
_DESCRIBES_THE_SHELL = ("PWD", "OLDPWD", "SHLVL", "_")


def create(
    uv: Uv,
    prefix: str | None,
    specs: Sequence[str],
    channels: Sequence[str] = (),
    *,
    pins: Mapping[str, str] | None = None,
    platform: str | None = None,
) -> None:
    """Without `prefix`, it only checks that the environment can be solved for `platform`."""
    context = uv.context.on_node()
    sources = Sources(context, uv.sources.client, uv.sources.proxy)
    if uv.context.image:
        uv = Uv(context, sources, is_musl=False)

    def fetch(folder: str) -> dict[str, Any]:
        context.say("Fetching rattler, for packages from conda")
        uv.run("pip", "install", "--python", sys.executable, "--target", folder, "--no-config", *_RATTLER, quiet=True)
        return {}

    tool = context.cache.obtain(tool_key("rattler", _RATTLER, sys.version), fetch, context.check)
    cache = os.path.join(context.cache.folder("downloads"), "rattler")
    request = {
        "packages": tool.folder,
        "cache": cache,
        "prefix": prefix,
        "platform": platform,
        "specs": specs,
        "constraints": [f"{name}=={version}" for name, version in (pins or {}).items()],
        "channels": channels,
        "condarc": [] if sources.proxy and sources.client["conda"] else indexes.condarc_texts(context.env),
        "lent": sources.client["conda"],
        "relayed": bool(sources.proxy),
    }
    program = [sys.executable, "-I", os.path.join(os.path.dirname(__file__), "rattler_program.py")]

    def attempt() -> None:
        given, network = json.dumps(request).encode(), sources.for_network()
        context.run(program, network, given=given, shown=lambda line: line.startswith("Installing "))

    with Lock(cache + ".lock").acquire_checking(context.check):
        try:
            attempt()
        except ToolError as error:
            if not (prefix and re.search(r"(?i)no such file|failed to (link|read)", str(error))):
                raise
            for folder in (cache, prefix):  # A purge has taken some of its downloads.
                remove_tree(folder)
            attempt()


def activation(uv: Uv, prefix: str) -> dict[str, str]:
    """Returns the variables that the packages in an environment set when it is activated."""
    found = {"CONDA_PREFIX": prefix}
    for name in sorted(list_folder(folder := f"{prefix}/etc/conda/env_vars.d")):
        found.update(read_json(os.path.join(folder, name)) or {})
    if list_folder(f"{prefix}/etc/conda/activate.d"):
        context, given = uv.context.on_node(), {**found, "PATH": f"{prefix}/bin:{os.environ.get('PATH', os.defpath)}"}
        script = 'for file in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$file" >&2; done; env -0'
        for name, _, value in (pair.partition("=") for pair in context.run_script(script, ["bash"], given).split("\0")):
            is_new = value != {**context.env, **given}.get(name)
            if name.isidentifier() and is_new and name not in (*_DESCRIBES_THE_SHELL, "PATH"):
                found[name] = value
    return found
