"""dstack's server, with the host as an SSH fleet."""

import re

from contenders.base import CannotRunError, Contender, eventually
from lab import LAB, hosts


class Dstack(Contender):
    name, environment = "dstack", "dstack"
    variables = {"DSTACK_DEFAULT_CREDS_DISABLED": "1", "DSTACK_SERVER_LOG_FORMAT": "standard"}  # noqa: RUF012

    def prepare_home(self) -> None:
        """Its check for updates has no switch, but is left out after a recent one."""
        (folder := self.home / ".cache/.dstack/cli").mkdir(parents=True)
        (folder / "last_check").touch()

    def first(self) -> str:
        self.host.install("sudo", '#!/bin/sh\nexec "$@"\n')  # Real root could write outside the lab.
        log = self.home / "server.log"
        self.serve("dstack", "server", "--yes")
        eventually(lambda: "is running at" in log.read_text())
        login = f"user: {hosts.USER}, identity_file: {LAB}/user_key, hosts: [{self.host.address}]"
        (self.project / "fleet.dstack.yml").write_text(f"type: fleet\nname: lab\nssh_config: {{{login}}}\n")
        self.call("dstack", "apply", "-y", "-d", "-f", "fleet.dstack.yml")
        eventually(lambda: "curl: (" in log.read_text())
        said = re.findall(r"curl: \(\d+\) ([^:\n]+)", log.read_text())[0]
        raise CannotRunError(f'Adding the host to a fleet downloads its agent, which needs the internet: "{said}"')
