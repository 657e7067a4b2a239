"""What a command costs before it does any work: scripts/lab run python benchmarks/start_up.py [NAME...]"""

import shutil
import sys
from pathlib import Path

from harness import FARCAST, Report, Work, command, copy_first_job, in_turns, main, scratch
from lab import CHECKOUT, hosts

PYTHON = command(sys.executable, "-c", "pass")


def against_python(report: Report) -> None:
    with scratch() as top:
        no_op = command(FARCAST, "run", "--on", "local", "--", "true")
        no_op()
        copy_first_job(top / "home/state.db", 9_999)
        listings = (command(FARCAST, "--help"), command(FARCAST, "jobs"), command(FARCAST, "jobs", "--json"))
        python, helped, listed, as_json, ran = in_turns(21, PYTHON, *listings, no_op)
    report.ratio("`--help`", helped, "`python -c pass`", python, 6)
    report.ratio("`jobs`, 10,000 stored", listed, "`python -c pass`", python, 12)
    report.ratio("`jobs --json`, all 10,000", as_json, "`python -c pass`", python, 12)
    report.ratio("No-op `run`, local, warm", ran, "`python -c pass`", python, 20)


def against_release(report: Report) -> None:
    """Each version has a home and a host of its own. The release runs from its wheel, with the same dependencies."""
    with scratch() as top:
        Path("farcast.yaml").write_text("run: 'true'\n")
        shutil.unpack_archive(next(CHECKOUT.glob("tests/stored/*.whl")), top / "release", "zip")
        shutil.copytree(CHECKOUT / "src", top / "checkout")
        command(sys.executable, "-m", "compileall", "-q", top / "release", top / "checkout")()
        machines = dict(zip(("checkout", "release"), hosts.start(2), strict=True))

        def both(*words: str) -> list[Work]:
            return [
                command(
                    "env",
                    f"PYTHONPATH={top / name}",
                    f"FARCAST_HOME={top / name}-home",
                    FARCAST,
                    *(word.format(host.name) for word in words),
                )
                for name, host in machines.items()
            ]

        for title, words in {
            "`--help`": ["--help"],
            "`run`, local": ["run"],
            "`run` over SSH": ["run", "--on", "ssh://{}"],
            "`run -d` over SSH": ["run", "-d", "--on", "ssh://{}"],
            "`sweep` of 4 over SSH": ["sweep", "env.A=1,2,3,4", "--on", "ssh://{}"],
            "`jobs`": ["jobs"],
        }.items():
            ours, theirs = in_turns(41, *both(*words))
            report.ratio(title, ours, "the last release", theirs, 1.05)
    for host in machines.values():
        host.shut_down()


if __name__ == "__main__":
    main({each.__name__: each for each in (against_python, against_release)})
