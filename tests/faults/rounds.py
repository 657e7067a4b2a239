"""Plays one round: a user who keeps asking for the job's results, and the faults that get in the way."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from driver import PROGRAM, Farcast
from farcast.model.status import ACTIVE
from faults import processes, workload
from faults.promises import Evidence
from lab import LAB, buckets

_PATIENCE = 150
"""Seconds for a round to settle once its last fault is over. It ends a hang, and measures nothing."""
_LINGERING = 45
"""Seconds that what belongs to an ended job may take to go, as a pod's end or Slurm's epilogue does."""
_AT_ONCE = ("kill client", "kill runner", "kill controller", "cut link", "preempt", "purge node")


class Round:
    def __init__(self, ground, plan):
        self.injected = []
        self.diary = []
        """What happened when, for whoever looks into a violation."""
        self._ground, self._plan = ground, plan
        self._secret = f"secret-{uuid.uuid4().hex}"
        self.witness = LAB / "signals" / uuid.uuid4().hex[:12]
        self.witness.mkdir()
        self.witness.chmod(0o777)
        self._farcast = farcast = Farcast(ground.client_disk.path)
        farcast.forget_logins(ground.folder)
        farcast.env.pop("PYTHONDONTWRITEBYTECODE", None)
        farcast.env |= ground.variables | {"TOKEN": self._secret}
        if plan.mount:
            farcast.env["PATH"] = f"{buckets.tools()}:{farcast.env['PATH']}"
        self._target, keys = ground.begin(plan, farcast)
        farcast.job_file(**workload.job(plan, self.witness, ground.bucket) | keys)
        farcast.write("data", workload.DATA)
        self._began = time.monotonic()
        self._client = None
        self._commands = []
        self._destroyed, self._leaks = set(), set()
        self._settled, self._healed, self._given_up = threading.Event(), threading.Event(), threading.Event()

    def play(self):
        faults = self._plan.faults
        with ThreadPoolExecutor(len(faults) + 1) as threads:
            user, injections = threads.submit(self._be_the_user), []
            try:
                for phase in ("launch", "submit", "run", "end"):
                    self._await(phase)
                    due = [fault for fault in faults if fault.phase == phase]
                    injections += [threads.submit(self._inject, fault) for fault in due]
                    if phase == "run":
                        self._settled.wait(max((fault.delay for fault in due), default=0) + 0.5)
                        self._leaks |= set(map(processes.describe, processes.having("cmdline", self._secret)))
                for injection in injections:
                    injection.result()
                self._healed.set()
                with contextlib.suppress(TimeoutError):
                    user.result(_PATIENCE)
            finally:
                self._given_up.set()
                self._healed.set()
                if self._client:
                    self._client.kill()
        return self._gather(user.result())

    def keep(self, folder):
        """Saves what would help to find a violation's cause."""
        folder.mkdir(parents=True)
        (folder / "diary").write_text("\n".join([repr(self._plan), *self.diary, ""]))
        places = {"client": self._ground.client_disk.path, "witness": self.witness}
        places |= {node.name: disk.path for disk, node in {d: n for n, d in self._ground.disks.items()}.items()}
        for name, path in places.items():
            skipped = shutil.ignore_patterns("runners", "objects", ".local", "mounted")
            with contextlib.suppress(shutil.Error):
                shutil.copytree(path, folder / name, symlinks=True, ignore=skipped)

    def clear(self):
        processes.kill(*self._processes())
        for folder in (self._farcast.home, self._farcast.project, self.witness):
            shutil.rmtree(folder)
        self._ground.forget()

    def _note(self, text):
        self.diary.append(f"{time.monotonic() - self._began:6.2f} {text}")

    def _await(self, phase):
        deadline = time.monotonic() + _PATIENCE
        has_begun = {"submit": self._jobs, "run": lambda: os.listdir(self.witness)}.get(phase)
        while has_begun and not (has_begun() or self._settled.wait(0.05) or time.monotonic() > deadline):
            continue
        if phase == "end":
            (self.witness / "go").touch()
        self._note(f"phase: {phase}")

    def _inject(self, fault):
        """A fault waits a while for a victim, and counts if it finds one before the job's results are all in."""
        name = fault.kind.replace(" ", "_").replace("-", "_")
        injure = getattr(self, f"_{name}", None) or getattr(self._ground, name)
        for pause in (fault.delay, *[0.4] * 25):
            if self._settled.wait(pause):
                return
            with injure(fault) as landed:
                if not landed:
                    continue
                self.injected.append(fault.kind)
                self._note(f"fault: {fault}")
                if fault.kind == "preempt" and self._ground.is_destroyed():
                    time.sleep(1)  # A pod goes on for a moment.
                    self._destroyed |= {run.name for run in workload.runs(self.witness)}
                elif fault.kind not in _AT_ONCE:
                    time.sleep(fault.seconds)
            self._note(f"over: {fault.kind}")
            return

    @contextlib.contextmanager
    def _kill_client(self, fault):
        if landed := bool((client := self._client) and client.poll() is None):
            client.kill()
        yield landed

    @contextlib.contextmanager
    def _kill_runner(self, fault):
        """The supervisor, the guardian, or both."""
        found = list(processes.runners(self._jobs()).values())
        pids = found[fault.choice % len(found)] if found else []
        yield processes.kill(*(pids[-1:], pids[:1], pids)[fault.choice // 7 % 3])

    @contextlib.contextmanager
    def _kill_controller(self, fault):
        ours = processes.having("environ", f"FARCAST_OUTPUT_DIR={self._farcast.home}/")
        yield processes.kill(*set(ours) & set(processes.having("cmdline", "farcast.controller.standalone")))

    @contextlib.contextmanager
    def _fill_client_disk(self, fault):
        self._ground.client_disk.fill()
        yield True
        self._ground.client_disk.free()

    @contextlib.contextmanager
    def _skew_client(self, fault):
        self._ground.client_clock.skew(fault.skew)
        yield True
        self._ground.client_clock.skew(0)

    def _jobs(self):
        return os.listdir(folder) if (folder := self._farcast.home / "jobs").exists() else []

    def _command(self, *arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        place = {"cwd": self._farcast.project, "env": self._farcast.env, "start_new_session": True}
        self._note(f"$ farcast {' '.join(arguments)}")
        with subprocess.Popen([PROGRAM, *arguments], **place, **pipes) as client:
            self._client = client
            try:
                streams = client.communicate(timeout=60 if self._given_up.is_set() else None)
            except subprocess.TimeoutExpired:
                client.kill()
                streams = client.communicate()
        self._commands.append(done := subprocess.CompletedProcess(arguments, client.returncode, *streams))
        shown = " ".join(done.stdout.split()) if "--json" in arguments else done.stdout[-300:]
        self._note(f"status {done.returncode}: {shown}\n{done.stderr}".strip())
        return done

    def _be_the_user(self):
        """Does what the messages advise until the job has ended and its outputs are here. Returns its status."""
        plan, status, launched = self._plan, None, None
        verb = ["sweep", "env.TRIAL=range(3)", "--parallel", "2"] if plan.trials else ["run"]
        verb += ["--controller", "local"] * plan.controller
        while not self._given_up.is_set():
            if status is None:
                launched = self._command(*verb, "--on", self._target, "-y", *["-d"] * plan.detached)
                self._launched = launched
            elif status:
                self._command("wait" if status["state"] in (*ACTIVE, "paused") else "pull", status["id"])
            was_healed, listed = self._healed.is_set(), self._command("jobs", "--json")
            status = _work_among(json.loads(listed.stdout)) if listed.returncode == 0 else {}
            if status and status["state"] not in (*ACTIVE, "paused") and status["outputs"] != "waiting":
                self._settled.set()
                if was_healed or not status["unreachable"]:
                    break
                self._healed.wait()  # A silent node may yet turn out to have outputs.
            self._given_up.wait(1)
        return status

    def _processes(self):
        runners = [pid for pids in processes.runners(self._jobs()).values() for pid in pids]
        return processes.having("environ", f"WITNESS={self.witness}") + runners

    def _gather(self, status):
        plan, farcast, ground = self._plan, self._farcast, self._ground
        results, log = {}, ""
        if status:
            results = {0: status}
            if plan.trials:
                trials = json.loads(self._command("trials", "--json", status["id"]).stdout or "[]")
                results = {trial["number"]: trial for trial in trials}
            log = (done := self._command("logs", status["id"])).stdout + done.stderr
        deadline = time.monotonic() + _LINGERING
        while strays := [*map(processes.describe, self._processes()), *ground.strays()]:
            if time.monotonic() > deadline:
                break
            time.sleep(1)
        places = {ground.client_disk.path, *ground.places()}
        search = ["grep", "-rlsF", "--devices=skip", "--exclude-dir=runners", "--exclude-dir=storage", "-f", "-"]
        found = subprocess.run([*search, *places], input=self._secret, capture_output=True, text=True).stdout.split()
        found += [f"the output of {done.args}" for done in self._commands if self._secret in done.stdout + done.stderr]
        files = [path for top in ("farcast-outputs", "results") for path in (farcast.project / top).rglob("*-*-*.*")]
        launched, runs = self._launched, workload.runs(self.witness)
        self._destroyed |= {run.name for run in runs if run.host.startswith(tuple(ground.doomed))}
        return Evidence(
            plan=plan,
            faults=set(self.injected),
            runs=runs,
            results=results,
            log=log,
            followed=launched.stdout + launched.stderr,
            followed_to_the_end=launched.returncode in (0, workload.EXIT_CODE) and not (plan.detached or plan.trials),
            outputs=[(path.name, path.read_bytes()) for path in files],
            destroyed=self._destroyed,
            strays=strays,
            leaks=[*self._leaks, *found],
            crashes=[done.stderr[-600:] for done in self._commands if "Traceback" in done.stderr],
        )


def _work_among(rows):
    return next((row for row in rows if not row["name"].startswith("controller-")), None)
