"""TorchX's `local_cwd` scheduler, and its `slurm` one on the login node."""

from contenders.base import SHOW, TRIALS, Contender
from contenders.login_node import OnLoginNode

_SWEEP = f"""
from torchx.runner import get_runner
with get_runner() as runner:
    apps = [runner.run_component("utils.sh", ["true"], "local_cwd") for _ in range({TRIALS})]
    assert all(runner.wait(app, wait_interval=0.1).state.name == "SUCCEEDED" for app in apps)
"""


class TorchX(Contender):
    name, environment = "TorchX", "torchx"

    def run(self) -> str:
        """The command may end before it has shown the job's output, so that is read from the log's file."""
        self.call("torchx", "run", "-s", "local_cwd", "-cfg", f"log_dir={self.home}/logs", "utils.sh", *SHOW.split())
        return "".join(path.read_text() for path in self.home.glob("logs/**/stdout.log"))

    def sweep(self) -> bool:
        self.call("python", "-c", _SWEEP)
        return True


class TorchXOnSlurm(OnLoginNode):
    name, environment = "TorchX", "torchx"

    def run(self) -> str:
        self.python("-m", "torchx.cli.main", "run", "-s", "slurm", "--wait", "utils.sh", *SHOW.split())
        return "".join(path.read_text() for path in self.project.glob("slurm-*.out"))
