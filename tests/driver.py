"""Drives the installed `farcast` command as a user would, with a home and a project folder of its own."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import lab

PROGRAM = str(Path(sys.executable).with_name("farcast"))
SAVES_ON_TERM = (
    "trap 'echo saved > $FARCAST_OUTPUT_DIR/state; exit 0' TERM\necho ready\nwhile :; do sleep 0.1 || :; done\n"
)
"""A script that runs until it is told to stop."""
_VENDORS = ("AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_", "R2_", "LAMBDA_", "RUNPOD_")


def require(condition, reason):
    """Skips a test that cannot run on this machine. In CI, where everything is installed, that is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_lab():
    require(lab.is_inside(), "needs the lab: run `scripts/test` as root")


def eventually(condition, seconds=60):
    """Returns the first true value. The limit is far beyond any honest wait: it ends a hang, and measures nothing."""
    began = asked = time.monotonic()
    while not (value := condition()):
        assert time.monotonic() < began + seconds, "it never happened"
        # Most conditions run a command, which takes the processor from the work that they wait for.
        time.sleep(0.1 + min(time.monotonic() - asked, 0.7))
        asked = time.monotonic()
    return value


def processes(word):
    """The ids of the processes, on this machine and every lab host, that have this word on their command line."""
    listing = subprocess.check_output(["ps", "-axww", "-o", "pid=,args="]).decode(errors="replace")
    return [int(line.split()[0]) for line in listing.splitlines() if word in line]


def files_in(folder):
    """Each file's text, by its path under `folder`."""
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text(errors="replace") for path in found}


def staged_bytes(folder):
    """How much of a fetch into `folder` has arrived."""
    try:
        return sum(path.stat().st_size for path in folder.glob(".farcast-*/*"))
    except FileNotFoundError:
        return 0


class Farcast:
    def __init__(self, folder):
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir(0o700)
        self.project.mkdir()
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "CUDA_"))}
        self.env |= {"FARCAST_HOME": str(self.home), "GIT_CONFIG_GLOBAL": os.devnull, "NO_COLOR": "1"}
        self.env["FARCAST_CLOUDS"] = ""  # Whatever credentials this machine has.
        self.targets = {}
        self._started = []

    def forget_logins(self, home):
        """Hides the clouds' and stores' settings of whoever runs the tests."""
        self.env = {name: value for name, value in self.env.items() if not name.startswith(_VENDORS)}
        self.env |= {"HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true"}

    @contextlib.contextmanager
    def with_python_path(self, folder):
        """Commands that start meanwhile import from `folder` first."""
        before = self.env.get("PYTHONPATH", "")
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), before]))
        try:
            yield
        finally:
            self.env["PYTHONPATH"] = before

    def add_target(self, name, **settings):
        self.targets[name] = settings
        (self.home / "config.yaml").write_text(yaml.safe_dump({"targets": self.targets}, sort_keys=False))
        return name

    def write(self, name, text=""):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def install(self, name, script):
        """Puts a program first on the client's PATH."""
        (path := self.home.parent / "programs" / name).parent.mkdir(exist_ok=True)
        path.write_text(script)
        path.chmod(0o755)
        self.env["PATH"] = f"{path.parent}:{self.env['PATH']}"

    def copy_example(self, name, to="."):
        """Without what running it in the checkout has left there."""
        left = shutil.ignore_patterns("results", "farcast-outputs", "multirun", "outputs", "__pycache__")
        shutil.copytree(lab.CHECKOUT / "examples" / name, self.project / to, ignore=left, dirs_exist_ok=True)

    def job_file(self, **job):
        return self.write("farcast.yaml", yaml.safe_dump(job, sort_keys=False))

    def __call__(self, *arguments, status=0, input="", env=None, text=True, cwd=None):
        """Runs to the end and checks the exit status, unless that is None."""
        done = subprocess.run(
            [PROGRAM, *map(str, arguments)],
            cwd=cwd or self.project,
            env=self.env | (env or {}),
            input=input.encode(),
            capture_output=True,
            start_new_session=True,
        )
        done.stderr = done.stderr.decode(errors="replace")
        done.stdout = done.stdout.decode(errors="replace") if text else done.stdout
        # The torchrun that has the store may exit while another is in their last barrier, which logs that and goes on.
        assert not re.search(r"(?m)^(?!.*elastic/agent/server/api\.py:\d+\]).*Traceback", done.stderr), done.stderr
        assert status in (None, done.returncode), f"status {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr}"
        return done

    def start(self, *arguments, **options):
        """In the background, with pipes and no terminal."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [PROGRAM, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=self.project, env=self.env, start_new_session=True, **pipes | options)
        self._started.append(process)
        return process

    def terminal(self, *arguments):
        import pexpect

        return pexpect.spawn(
            PROGRAM,
            list(map(str, arguments)),
            cwd=self.project,
            env=self.env,
            encoding="utf-8",
            timeout=60,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # Also when the tests run under nohup.
        )

    def submit(self, *arguments):
        return self("run", "-d", *arguments).stdout.strip()

    def jobs(self, *arguments):
        """A listing gives a node four seconds, which a busy machine may miss. It gets a second chance."""
        listed = self("jobs", "--json", *arguments).stdout
        if "no answer" in listed:
            listed = self("jobs", "--json", *arguments).stdout
        return json.loads(listed)

    def status(self, job="last"):
        return self.jobs(job)[0]

    def trials(self, *arguments):
        return json.loads(self("trials", "--json", *arguments).stdout)

    def await_state(self, job, *states):
        return eventually(lambda: (status := self.status(job))["state"] in states and status)

    def await_reason(self, job, words):
        return eventually(lambda: words in ((status := self.status(job))["reason"] or "") and status)

    def await_log(self, job, text, times=1):
        eventually(lambda: self("logs", job).stdout.count(text) >= times)

    def outputs(self, job="last"):
        """What came back from $FARCAST_OUTPUT_DIR."""
        return files_in(self.project / "farcast-outputs" / self.status(job)["id"])

    def clean_up(self):
        import farcast

        for process in self._started:
            with process:
                process.kill()
        if (self.home / "state.db").exists():
            try:
                with farcast.Client(self.home) as client:
                    for status in client.jobs(refresh=False):
                        if status.active:
                            client.find(status.id).cancel(wait=False, force=True)
            except farcast.FarcastError:
                pass  # The test has broken the store on purpose.
