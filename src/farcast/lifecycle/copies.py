"""Takes any file or folder from a job that is running or has ended."""

import os
import posixpath

from msgspec.structs import replace

from farcast.data.copies import Copy
from farcast.data.download import Incoming
from farcast.data.merging import OutputFile
from farcast.data.meter import Meter
from farcast.lifecycle import sealed
from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import InfrastructureError, InputError, NotYetError
from farcast.model.events import Delivery
from farcast.model.units import abridged
from farcast.runner.protocol.wire import CHUNK
from farcast.transport.agent import AgentSession

_OUTPUT_DIR = "$FARCAST_OUTPUT_DIR"


def copy(context: NodeContext, job: str, path: str, destination: str, node: int) -> Delivery:
    launch, path = context.jobs.latest_launch(job), posixpath.normpath(path or ".")
    launch.require_rank(node)
    name = "" if (last := posixpath.basename(path)) in (".", "..", "~", _OUTPUT_DIR) else last
    try:
        with Meter("Copying", context.listener) as meter:
            if context.has_files(launch):
                done, files = _from_node(context, job, node, path, (destination, name), meter)
            else:
                done, files = _from_outputs(context, job, path, (destination, name))
        done.finish()
    except NotYetError:
        raise InputError(f"job {job} has not started, so it has no files yet.") from None
    except OSError as error:
        raise InfrastructureError(f"cannot write {error.filename2 or error.filename}: {error.strerror}.") from None
    return Delivery(done.top, sum(not file.is_folder for file in files), sum(file.size for file in files))


def _from_node(
    context: NodeContext, job: str, node: int, path: str, to: tuple[str, str], meter: Meter
) -> tuple[Copy, list[OutputFile]]:
    launch = context.jobs.latest_launch(job)
    scheduler, route = context.scheduler(launch.target), context.route(launch, node)
    if path.startswith("/") and context.jobs.get(job).state == "running":  # It may be on the node's own disk.
        route = scheduler.node_route(launch, node)
    with context.sessions.borrow(route) as session:
        listing, stream = AgentSession(session).copy(folder=launch.folder(node), path=path)
        for warning in listing["warnings"]:
            context.warn(f"{warning}.")
        if not listing["files"]:
            if not listing["started"]:
                raise InputError(f"job {job} has not started on {route.name}, so it has no files there.")
            raise InputError(f"job {job} has no `{path}`. `farcast ssh {job} -- ls` shows what it has.")
        files = [OutputFile(node, *entry) for entry in listing["files"]]
        done, contents = Copy(*to, files), [file for file in files if file.has_content]
        meter.expect(sum(file.size for file in contents))
        incoming = Incoming(stream, route.name, meter)
        for file in contents:
            done.write(file, incoming.take(file.size))
        changed = [file.name or path for file, state in zip(contents, incoming.finish(), strict=True) if state is None]
    if changed:
        context.warn(f"the job wrote to {abridged(changed, 1)} during the copy, which may so be incomplete.")
    return done, files


def _from_outputs(context: NodeContext, job: str, path: str, to: tuple[str, str]) -> tuple[Copy, list[OutputFile]]:
    outputs = sealed.read(context, job)
    if not (part := outputs.part(path.removeprefix(_OUTPUT_DIR)) if path != "." else {}):
        raise InputError(
            f"the nodes of job {job} are gone, and `{path}` is none of its outputs. With `-c NAME`, a job's nodes stay."
        )
    files = [
        replace(OutputFile(rank, *entry), name="" if name == "." else name) for name, (rank, entry) in part.items()
    ]
    done, contents = Copy(*to, files), [file for file in files if file.has_content]
    with sealed.Contents(context, job, outputs).paths([(str(one.digest), b"", one.size) for one in contents]) as paths:
        for file in contents:
            with open(paths[str(file.digest)], "rb", buffering=0) as source:
                done.write(file, (os.read(source.fileno(), CHUNK) for _ in range(0, file.size, CHUNK)))
    return done, files
