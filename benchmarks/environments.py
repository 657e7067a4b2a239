"""What an environment costs on a stock host: scripts/lab run python benchmarks/environments.py [NAME...]"""

import itertools
import subprocess
import zipfile
from pathlib import Path

from harness import FARCAST, Report, Work, command, format_time, in_turns, main, scratch
from lab import LAB, hosts
from lab.index import WHEELS, Index

PACKAGES = "numpy scipy pandas scikit-learn"
SHARED = ("ssh", "-oControlMaster=auto", "-oControlPath=/run/client/%C", "-oControlPersist=60")
FIRST_LINE = "python -c pass"


class Setting:
    """A stock host for Farcast, and one with pip, the venv module and uv for the baselines."""

    def __init__(self) -> None:
        self.index = Index()
        self.stock = hosts.Host().boot()
        self.equipped = hosts.Host(prepare="umount --lazy /usr").boot()
        with zipfile.ZipFile(next(WHEELS.glob("uv-*.whl"))) as wheel:
            (LAB / "uv").write_bytes(wheel.read(next(name for name in wheel.namelist() if name.endswith("scripts/uv"))))
        (LAB / "uv").chmod(0o755)
        self.run = command(FARCAST, "run", "--on", f"ssh://{self.stock.name}")
        Path("requirements.txt").write_text(PACKAGES.replace(" ", "\n") + "\n")
        settings = f"dependencies: requirements.txt\nenv: {{PIP_INDEX_URL: '{self.index.simple}'}}\n"
        Path("farcast.yaml").write_text(f"{settings}run: {FIRST_LINE}\n")

    def bare(self, script: str) -> Work:
        variables = f"export PIP_INDEX_URL={self.index.simple} UV_INDEX_URL={self.index.simple}"
        return command(*SHARED, self.equipped.name, f"{variables}; {script} && env/bin/{FIRST_LINE}")

    def empty(self) -> None:
        for host in (self.stock, self.equipped):
            host.run("rm -rf .farcast .cache env; sync")

    def close(self) -> None:
        self.stock.shut_down()
        self.equipped.shut_down()


def first_run(report: Report) -> None:
    with scratch():
        setting = Setting()
        with_pip = setting.bare(f"python3 -m venv env && env/bin/pip install -q {PACKAGES}")
        with_uv = setting.bare(f"{LAB}/uv venv -q env && {LAB}/uv pip install -q -p env {PACKAGES}")
        ours, pip, uv = in_turns(3, setting.run, with_pip, with_uv, before=setting.empty)
    report.ratio("First run on a stock host", ours, "`venv` and pip", pip, 0.25)
    report.row("The same", format_time(ours), f"{format_time(uv)}, bare uv", ours - uv, 2, " s more")
    setting.close()


def edit_and_run(report: Report) -> None:
    with scratch():
        setting, edits = Setting(), itertools.count()
        without = ("dependencies=null", "project=without", "run=python3 -c pass")
        plain = command(FARCAST, "run", "--on", f"ssh://{setting.stock.name}", *without)
        ours, theirs = in_turns(31, setting.run, plain, before=lambda: Path("train.py").write_text(str(next(edits))))
    report.ratio("Edit and run, dependencies unchanged", ours, "the job without any", theirs, 1.1)
    setting.close()


def eight_at_once(report: Report) -> None:
    def disk() -> int:
        return int(setting.stock.run("du -sm .farcast").split()[0])

    with scratch():
        setting = Setting()
        setting.run()
        one = disk()
        setting.empty()
        before = setting.index.count("numpy")
        meet = "echo >> ~/met; until [ $(wc -l < ~/met) = 8 ]; do sleep 0.1; done"
        words = [FARCAST, "run", "--on", f"ssh://{setting.stock.name}", f"run={meet}; python -c 'import numpy'"]
        started = [subprocess.Popen(words, stderr=subprocess.DEVNULL) for _ in range(8)]
        assert [process.wait() for process in started] == [0] * 8
        builds = len(setting.stock.run("ls -d .farcast/node/environments/built/env-*").split())
        assert setting.index.count("numpy") - before == builds
        report.row("Eight jobs at once: builds", str(builds), "", builds, 1, "")
        report.row("Their disk space", f"{disk()} MB", f"{one} MB, one job", disk() / one, 1.2, "x")
    setting.close()


def one_more_package(report: Report) -> None:
    with scratch():
        setting, numbers = Setting(), itertools.count()
        setting.run()
        setting.bare(f"{LAB}/uv venv -q env && {LAB}/uv pip install -q -p env {PACKAGES}")()
        name = ""

        def publish() -> None:
            nonlocal name
            setting.index.add(name := f"small{next(numbers)}", "1.0")
            Path("requirements.txt").write_text("\n".join([*PACKAGES.split(), name]))

        def with_uv() -> None:
            setting.bare(f"{LAB}/uv pip install -q -p env {PACKAGES} {name}")()

        ours, uv = in_turns(7, setting.run, with_uv, before=publish)
    report.row(
        "Add one small package, and run", format_time(ours), f"{format_time(uv)}, bare uv", ours - uv, 1, " s more"
    )
    setting.close()


if __name__ == "__main__":
    main({work.__name__: work for work in (first_run, edit_and_run, eight_at_once, one_more_package)})
