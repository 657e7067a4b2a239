"""The command line's manners: help, errors, listings, completion."""

import contextlib
import json
import os
import sqlite3
import subprocess

import pytest

from driver import PROGRAM
from farcast.cli.main import COMMANDS


def test_every_command_has_help(farcast):
    overview = farcast("--help").stdout
    for name in (name for section in COMMANDS.values() for name in section):
        assert f"\n  {name} " in overview
        assert farcast(name, "--help").stdout.startswith(f"Usage: farcast {name}")


@pytest.mark.parametrize(
    ("files", "run", "dependencies"),
    [
        ({}, "echo Hello from $(hostname)", None),
        ({"requirements.txt": "", "train.py": "dist.init_process_group()"}, "torchrun train.py", ["requirements.txt"]),
        ({"pyproject.toml": "[project]", "my: model.py": ""}, "python3 'my: model.py'", ["pyproject.toml"]),
        ({"setup.py": "", "run.sh": ""}, "bash run.sh", ["setup.py"]),
    ],
)
def test_init_fits_the_folder(farcast, files, run, dependencies):
    for name, text in files.items():
        farcast.write(name, text)
    farcast("init")
    ((job,),) = [file["jobs"] for file in json.loads(farcast("check", "--json").stdout)]
    assert job["run"] == run
    assert job["dependencies"] == dependencies
    assert "exists already" in farcast("init", status=2).stderr


def test_a_bad_job_file_gets_every_error_at_once(farcast):
    farcast.write("farcast.yaml", "nodes: two\nresources:\n  gpu: 1\ntimeout: soon\nrun: touch ran\n")
    errors = farcast("run", status=2).stderr.splitlines()
    assert [line.split(" ")[0] for line in errors] == ["farcast.yaml:1:8:", "farcast.yaml:3:3:", "farcast.yaml:4:10:"]
    assert "Did you mean `gpus`?" in errors[1]
    assert farcast.jobs() == []


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["run"], "farcast init"),
        (["run", "absent.yaml"], "absent.yaml"),
        (["run", "python", "train.py"], "after `--`"),
        (["run", "--"], "command is empty"),
        (["run", "--on", "locl", "--", "true"], "Did you mean `local`?"),
        (["run", "--on", "ssh://-oProxyCommand=x", "--", "true"], "no SSH address"),
        (["run", "-c", "../up", "--", "true"], "cannot name a cluster"),
        (["run", "secrets=[ABSENT]", "--", "true"], "farcast secrets set ABSENT"),
        (["run", "inputs.data=./absent", "--", "true"], "absent"),
        (["run", "nodse=2", "--", "true"], "Did you mean `nodes`?"),
        (["logs", "nothing"], "no job `nothing`"),
        (["wait", "last"], "no job `last`"),
        (["wait", "x", "--timeout", "soon"], "a duration"),
        (["down", "nothing", "-y"], "no cluster `nothing`"),
        (["ssh", "nothing"], "farcast clusters"),
        (["doctor", "nothing"], "no target `nothing`"),
        (["secrets", "set", "KEY", "value"], "history"),
        (["secrets", "set", "KEY"], "not empty"),
        (["secrets", "rm", "KEY"], "no secret `KEY`"),
        (["job"], "Did you mean `jobs`?"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_gets_a_remedy_and_launches_nothing(farcast, arguments, advice):
    done = farcast(*arguments, status=2)
    assert (advice in done.stderr, done.stdout) == (True, ""), done.stderr
    assert not (farcast.home / "node/jobs").exists()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (
            "targets:\n  lab: {type: ssh, host: a}\n",
            "config.yaml:2:20: unknown key `targets.lab.host`. Did you mean `hosts`?",
        ),
        ("targets:\n  lab: {type: shh}\n", "Did you mean `ssh`?"),
        ("targets:\n  lab: {type: ssh, hosts: []}\n", "config.yaml:2:27:"),
        ("lab: {type: ssh}\n", "Targets go under `targets:`"),
        ("version: 2\n", "Upgrade"),
    ],
)
def test_a_bad_configuration_names_its_line(farcast, text, error):
    (farcast.home / "config.yaml").write_text(text)
    assert error in farcast("run", "--on", "lab", "--", "true", status=2).stderr
    assert error in farcast("doctor", status=125).stdout


def test_a_setting_without_effect_is_named(farcast):
    warning = farcast("run", "resources.spot=true", "slurm.qos=high", "--", "true").stderr
    assert "`slurm`, `resources.spot` have no effect on local" in warning


def test_jobs_are_listed_newest_first_and_found_by_any_name(farcast):
    for name in ("a", "b", "a"):
        farcast("run", f"name={name}", "--", "echo", name)
    jobs = farcast.jobs()
    assert [job["name"] for job in jobs] == ["a", "b", "a"]
    assert {"id", "name", "state", "exit_code", "reason", "target", "cluster", "attempts"} <= jobs[0].keys()
    assert farcast.jobs("a") == farcast.jobs("last") == farcast.jobs(jobs[0]["id"][:6]) == jobs[:1]
    assert [line.split()[:3] for line in farcast("jobs").stdout.splitlines()[1:]] == [
        [job["id"], job["name"], "succeeded"] for job in jobs
    ]
    assert jobs[1]["cluster"] in farcast("jobs", "b").stdout


def test_waiting_can_give_up_and_a_closed_pipe_stops_no_job(farcast, signals):
    client = farcast.start("run", "--", "bash", "-c", f"echo a; {signals.wait('more')}; echo b; {signals.wait()}")
    client.stdout.readline()
    client.stdout.close()
    signals.send("more")
    assert (client.wait(), "Traceback" in client.stderr.read()) == (141, False)
    farcast("wait", "last", "--timeout", "0.5", status=124)
    signals.send()
    farcast("wait", "last")


def test_secrets_are_listed_without_values(farcast):
    farcast("secrets", "set", "KEY", input="value")
    assert [secret["name"] for secret in json.loads(farcast("secrets", "list", "--json").stdout)] == ["KEY"]
    assert "value" not in farcast("secrets", "list").stdout
    assert "-y" in farcast("secrets", "rm", "KEY", status=2).stderr
    farcast("secrets", "rm", "KEY", "-y")
    assert json.loads(farcast("secrets", "list", "--json").stdout) == []


def test_a_store_from_a_newer_release_or_a_broken_one_is_left_alone(farcast):
    farcast("jobs")
    with sqlite3.connect(farcast.home / "state.db") as store:
        store.execute("PRAGMA user_version = 999")
    store.close()
    assert "newer Farcast" in farcast("jobs", status=2).stderr
    (farcast.home / "state.db").write_text("not a database" * 100)
    assert "state.db" in farcast("jobs", status=125).stderr


def test_bash_completes_commands_jobs_and_targets(farcast):
    farcast.add_target("laboratory", type="ssh", hosts=["unused"])
    farcast("run", "name=finetune", "--on", "local", "--", "true")
    script = """
        eval "$(farcast completion bash)"
        offer() {
            COMP_WORDS=(farcast "$@") COMP_CWORD=$# COMPREPLY=()
            _farcast_completion farcast; echo "${COMPREPLY[@]}"
        }
        offer ca; offer logs finet; offer run --on lab
    """
    env = farcast.env | {"PATH": f"{os.path.dirname(PROGRAM)}:{farcast.env['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True).split() == [
        "cancel",
        "finetune",
        "laboratory",
    ]


def test_a_retry_rule_without_attempts_is_warned_of(farcast):
    assert "Set `retry.attempts`" in farcast("run", "retry.when=[timeout]", "--", "true").stderr


def test_wait_ends_with_an_error_if_the_store_refuses_every_write(farcast, signals):
    job = farcast.submit("--", "sh", "-c", signals.wait())
    farcast.await_state(job, "running")
    with contextlib.closing(sqlite3.connect(farcast.home / "state.db", isolation_level=None)) as store:
        store.execute("CREATE TRIGGER broken BEFORE UPDATE ON jobs BEGIN SELECT RAISE(FAIL, 'disk I/O error'); END")
        signals.send()
        assert "state.db: disk I/O error. Check its disk" in farcast("wait", job, status=125).stderr
        store.execute("DROP TRIGGER broken")
    farcast("wait", job)


def test_a_target_whose_name_is_no_text_is_refused_like_any_unknown_one(farcast):
    farcast("run", "--", "true")
    assert "there is no target" in farcast("run", "--on", "\udcff", "--", "true", status=2).stderr
