"""What a controller does in place of delivering outputs: it copies the folders of nodes that are about to go.

The copies lie in its home as on a node. When the controller ends, they become the client's, which delivers from them.
"""

from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.lifecycle.state.observations import Kept
from farcast.model.errors import GoneError, UnreachableError
from farcast.model.launch import Launch
from farcast.transport.agent import AgentSession
from farcast.transport.parallel import do_each


def keep(context: NodeContext, job: str) -> None:
    """Does nothing if the nodes keep the folders themselves. The caller holds the job's lock."""
    launch = context.jobs.latest_launch(job)
    if launch.kept or launch.released or context.keeps_files(launch):
        return

    def copy(rank: int) -> None:
        try:
            _copy(context, launch, rank)
        except UnreachableError as error:
            # Without `ended`, a retry has given the silent nodes up.
            if not (isinstance(error, GoneError) or (rank in launch.silent and not launch.ended)):
                raise

    do_each(copy, range(len(launch.placements)))
    writer.apply(context.jobs, job, Kept(launch.attempt))


def _copy(context: NodeContext, launch: Launch, rank: int) -> None:
    sessions, folder = context.sessions, launch.folder(rank)
    with sessions.borrow(context.route(launch, rank)) as source, sessions.borrow(context.kept_route) as copy:
        if chunks := AgentSession(source).read_folder(folder=folder):
            AgentSession(copy).write_folder(chunks, folder=folder)
