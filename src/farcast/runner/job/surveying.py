"""Checks a workspace's files in the agent, while the client is still checking its own.

The supervisor is forked from that agent, and so inherits what was found. It is of use only if no job has been in the
workspace since, and only for a moment, because a person with a shell may change the workspace too.
"""

from __future__ import annotations

import contextlib
import itertools
import os

from farcast.runner.job.workspace import Workspace
from farcast.runner.shared.files import list_folder
from farcast.runner.storage.survey import Survey

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.storage.root import Root


def survey(root: Root, cluster: str) -> None:
    """Surveys the first idle workspace of the project that the cluster ran last, which the next job usually gets."""
    with contextlib.suppress(OSError, ValueError):
        top = os.path.join(root.path, "workspaces", cluster)
        firsts = (os.path.join(top, project, f"{root.host}-0") for project in list_folder(top))
        project = os.path.dirname(max(filter(os.path.isdir, firsts), key=os.path.getmtime))
        for number in itertools.count():
            workspace = Workspace(root, os.path.join(project, f"{root.host}-{number}"))
            if (owner := workspace.owner()) is None or not owner.uses_its_files():
                break
        if owner and owner.ending():
            workspace.note_survey(owner, Survey(workspace.path, workspace.ledger))
