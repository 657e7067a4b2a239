"""Remembers whether a host reaches the indexes that a job needs, so that a warm launch does not have to ask."""

from __future__ import annotations

import os
import re

from farcast.runner.environments.cache import key_of
from farcast.runner.shared.files import read_file, replace_file
from farcast.runner.storage.root import NodeError, host_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.environments.commands import BuildContext
    from farcast.runner.protocol.environments import EnvironmentSpec, IndexSettings

_DIRECT, _THROUGH_CLIENT = b"direct", b"client"
_NO_ROUTE = re.compile(r"(?i)dns error|tcp connect|sending request|unreachable|no route|timed out|name resolution")


def is_known_direct(context: BuildContext, spec: EnvironmentSpec, client: IndexSettings | None) -> bool:
    return read_file(_note(context, spec, client)) == _DIRECT


def is_direct(context: BuildContext, spec: EnvironmentSpec, client: IndexSettings | None) -> bool:
    from farcast.runner.environments.requirements import split_options
    from farcast.runner.environments.sources import Sources

    if known := read_file(note := _note(context, spec, client)):
        return known == _DIRECT
    sources = Sources(context, client)
    options = split_options([line["text"] for line in spec["requirements"]], "/", context.env)[1]
    if answer := all(map(sources.can_reach, {*sources.index_urls()[:1], *sources.index_urls(options)})):
        replace_file(note, _DIRECT)
    return answer


def with_advice(
    error: NodeError, context: BuildContext, spec: EnvironmentSpec, client: IndexSettings | None
) -> NodeError:
    """After a build that found no route, the next one on this host goes through the client."""
    if not _NO_ROUTE.search(str(error)):
        return error
    replace_file(_note(context, spec, client), _THROUGH_CLIENT)
    cause = str(error).rpartition(". ")[0]
    return NodeError(
        f"{cause}. This node cannot reach it. Run the job again, and the packages go through the client; "
        "on Kubernetes, give the target `internet: false`"
    )


def _note(context: BuildContext, spec: EnvironmentSpec, client: IndexSettings | None) -> str:
    options = [line["text"] for line in spec["requirements"] if line["text"].startswith("-")]
    lent = [re.sub(r"//[^/]*@", "", text) for text in (client["pip"].values() if client else ())]
    variables = [context.env.get(name, "").rpartition("@")[2] for name in ("PIP_INDEX_URL", "UV_INDEX_URL")]
    return os.path.join(context.cache.folder("notes"), key_of("route", host_name(), options, lent, variables))
