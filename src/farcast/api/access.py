"""The part of the client that makes jobs and clusters SSH hosts for other programs, such as editors."""

import re
import shlex
import sys

from farcast.lifecycle.context import Context
from farcast.model.errors import InputError, missing_extra

_DOMAIN = ".farcast"


class SshHosts:
    _context: Context

    def ssh_config(self) -> str:
        """Writes the OpenSSH settings for the hosts `JOB.farcast` and `CLUSTER.farcast`, and returns their path."""
        from farcast.lifecycle.shells import write_ssh_config

        _require_extra()
        words = [
            "env",
            f"FARCAST_HOME={self._context.home.path}",
            sys.executable,
            "-P",
            "-m",
            "farcast",
            "ssh",
            "--stdio",
        ]
        return write_ssh_config(self._context, f"*{_DOMAIN}", f"{shlex.join(words).replace('%', '%%')} %n")

    def serve_ssh(self, host: str) -> None:
        """Is that host's SSH server on standard input and output. `nodeRANK.` before its name chooses a node."""
        from farcast.lifecycle import shells

        _require_extra()
        from farcast.lifecycle.access import links, ssh_host

        found = re.fullmatch(r"(?:node([0-9]{1,6})\.)?(.+)", host.removesuffix(_DOMAIN))
        if found is None:
            raise InputError(f"`{host}` names no job and no cluster. Write JOB{_DOMAIN}.")
        job, node = shells.job_at(self._context, found[2]), int(found[1] or 0)
        link = links.NodeLink(self._context, job, node, or_login_node=True)
        try:
            otherwise = shells.way_in(self._context, job, node)
            link.connect(may_prompt=True)
            ssh_host.serve(link, otherwise)
        finally:
            link.close()


def _require_extra() -> None:
    import importlib.util

    if importlib.util.find_spec("paramiko") is None:
        raise missing_extra("reaching a job as an SSH host", "ssh")
