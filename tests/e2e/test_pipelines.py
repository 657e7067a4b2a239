"""Pipelines: reuse, other targets, lost nodes and lost word, limits and costs."""

import json
import re

import yaml

from driver import eventually, processes
from lab import gpus


def rows(farcast, pipeline="last"):
    return {step["name"]: step for step in farcast.trials(pipeline)}


def test_a_step_is_reused_only_if_nothing_has_changed_and_its_result_is_whole(farcast, signals):
    farcast.write("src/prep.sh", "echo rows")
    farcast.write("notes", "one")
    steps = {
        "prep": {"reuse": ["src"], "run": f"{signals.note('prep')}; sh src/prep.sh > $FARCAST_OUTPUT_DIR/data"},
        "fit": {"reuse": [], "inputs": {"in": "step://prep"}, "run": f"{signals.note('fit')}; [ -z $BREAK ]"},
        "show": {"needs": "fit", "inputs": {"in": "step://prep"}, "run": "cat in/data"},
    }
    farcast.job_file(steps=steps)

    def ran(*words, status=0):
        before = len(signals.notes())
        done = farcast("run", *words, status=status)
        return signals.notes()[before:], done.stdout

    assert ran() == (["prep", "fit"], "[show] rows\n")
    farcast.write("notes", "two")
    assert ran() == ([], "[show] rows\n")
    assert rows(farcast)["prep"]["reason"].startswith("reused the result of ")
    for _ in range(2):  # A failure is never reused.
        assert ran("steps.fit.env.BREAK=1", status=1) == (["fit"], "")
    farcast.write("src/prep.sh", "echo other")
    assert ran() == (["prep", "fit"], "[show] other\n")
    for path in (*farcast.home.glob("node/jobs/*/outputs/0/data"), *farcast.project.glob("farcast-outputs/*/*/data")):
        path.unlink()
    assert ran() == (["prep", "fit"], "[show] other\n")
    refusal = farcast("run", "steps.prep.reuse=[scr]", status=2).stderr
    assert "farcast.yaml:3: `scr` in `reuse` of the step `prep` matches no file" in refusal


def test_across_targets_later_commands_carry_it_on_and_gc_keeps_what_it_needs(farcast, ssh_target, signals):
    farcast.write("frozen/file", "as submitted")
    steps = {
        "prep": "hostname > $FARCAST_OUTPUT_DIR/from",
        "gate": signals.wait(),
        "fit": {
            "target": ssh_target,
            "needs": "gate",
            "inputs": {"in": "step://prep", "data": "frozen"},
            "run": "echo $(cat in/from data/file) $(hostname) > $FARCAST_OUTPUT_DIR/model",
        },
    }
    farcast.job_file(steps=steps)
    done = farcast("run", "-d", "--on", "local")
    assert "cannot start fit by themselves, so that takes an attached command" in done.stderr
    pipeline = done.stdout.strip()
    eventually(lambda: rows(farcast)["prep"]["state"] == "succeeded")
    farcast.write("frozen/file", "edited")
    farcast("gc", "--older-than", "0s", "--force", "-y")
    signals.send()
    farcast.await_state(pipeline, "succeeded")
    farcast("pull", pipeline, "got")
    assert (farcast.project / "got/fit/model").read_text().startswith("client as submitted node")
    assert farcast("run", f"inputs.in=job://{pipeline}/prep", "steps=null", "--", "cat", "in/from").stdout == "client\n"
    farcast("gc", "--older-than", "0s", "--force", "-y")
    assert farcast.jobs() == []


def test_a_step_that_can_run_nowhere_or_a_failed_job_stops_it_before_anything_starts(farcast):
    farcast.job_file(steps={"first": "true", "second": {"needs": "first", "resources": {"cpus": 9999}, "run": "true"}})
    assert "the step `second`: this job can never run on local" in farcast("run", "--on", "local", status=2).stderr
    assert "has no one `run` to replace" in farcast("run", "--", "true", status=2).stderr
    assert "is a pipeline" in farcast("sweep", "env.A=1,2", status=2).stderr
    assert farcast.jobs() == []
    farcast.job_file(run="exit 3")
    farcast("run", status=3)
    assert "has ended as `failed`, so nothing can run after it" in farcast("run", "--after", "last", status=2).stderr


def test_a_job_after_another_gets_its_outputs_or_is_skipped_and_cancel_leaves_nothing(farcast, signals, word):
    good = farcast.submit("--", "sh", "-c", f"{signals.wait()}; echo model > $FARCAST_OUTPUT_DIR/m")
    bad = farcast.submit("--", "sh", "-c", f"{signals.wait()}; exit 1")
    never, dropped = (farcast.submit("--after", job, "--", "echo", word) for job in (bad, good))
    farcast("cancel", dropped)
    command = farcast.start("run", "--after", good, f"inputs.m=job://{good}/m", "--", "sh", "-c", "cat m; exit 7")
    eventually(lambda: len(farcast.jobs()) == 5)
    signals.send()
    assert (command.communicate()[0], command.returncode) == ("model\n", 7)
    farcast("wait", never, status=125)
    assert farcast.trials(never)[0]["reason"] == f"it needs job {bad}, which did not succeed"
    assert (farcast.status(dropped)["state"], farcast("logs", dropped).stdout, processes(word)) == ("cancelled", "", [])


def test_a_fan_spreads_over_the_hosts_and_a_host_starts_only_so_many_steps(farcast, ssh_target, signals):
    script = f"{signals.note('$(hostname)')}; {signals.wait()}"
    steps = {"first": signals.wait("first")} | {f"s{n}": {"needs": "first", "run": script} for n in range(36)}
    farcast.job_file(workdir=None, steps=steps)
    pipeline = farcast.submit("--on", ssh_target)
    signals.send("first")
    eventually(lambda: len(signals.notes()) >= 32)
    assert [step["state"] for step in farcast.trials()].count("queued") == 4
    signals.send()
    eventually(lambda: len(signals.notes()) == 36)
    assert [signals.notes().count(host) for host in set(signals.notes())] == [18, 18]
    farcast("wait", pipeline)


def test_a_command_stands_in_if_a_restarted_host_misses_word_of_a_need(farcast, own_pool, signals):
    own_pool[1].install("nvidia-smi", gpus.nvidia_smi(gpus.T4))
    fit = {"resources": {"gpus": 1}, "inputs": {"in": "step://prep"}, "run": "cat in/data; hostname"}
    farcast.job_file(steps={"prep": f"{signals.wait()}; hostname > $FARCAST_OUTPUT_DIR/data", "fit": fit})
    pipeline = farcast.submit("--on", "pool")
    own_pool[1].power_off()
    own_pool[1].boot()
    signals.send()
    assert "the hosts could not pass on what the step `fit` needs" in farcast("wait", pipeline).stderr
    assert farcast("logs", pipeline, "--trial", 1).stdout.split() == [host.name for host in own_pool]


def test_slurm_holds_waiting_steps_in_its_queue_and_drops_those_that_never_can_run(
    farcast, slurm_target, slurm, signals
):
    farcast.job_file(steps={"a": f"{signals.wait()}; exit 1", "b": {"needs": "a"}, "c": {"needs": "b"}}, run="true")
    pipeline = farcast.submit("--on", slurm_target)

    def queue():
        listed = slurm.login.run("squeue --noheader --format='%j %T %r' --sort=i")
        return [line for line in listed.splitlines() if "." in line]

    eventually(
        lambda: [line.split()[1:] for line in queue()] == [["RUNNING", "None"], *[["PENDING", "Dependency"]] * 2]
    )
    signals.send()
    eventually(lambda: not queue())
    farcast("wait", pipeline, status=1)
    assert [step["state"] for step in farcast.trials()] == ["failed", "skipped", "skipped"]


def test_a_step_waits_for_a_need_that_pbs_runs_again_under_another_id(farcast, pbs_target, signals):
    first = {
        "retry": {"attempts": 2, "when": ["timeout"]},
        "timeout": "2s",
        "run": "[ $FARCAST_ATTEMPT = 2 ] || sleep 60",
    }
    farcast.job_file(grace=0, steps={"a": first, "b": {"needs": "a", "run": signals.note("b")}})
    pipeline = farcast.submit("--on", pbs_target)
    eventually(signals.notes)
    farcast("wait", pipeline)
    assert [(step["state"], step["attempts"]) for step in farcast.trials()] == [("succeeded", 2), ("succeeded", 1)]


def test_a_step_rents_only_when_it_is_due_and_only_what_was_agreed_at_submit(farcast, new_cloud, signals):
    cloud = new_cloud("lambda")
    fit = {"target": "lambda", "inputs": {"in": "step://prep"}, "run": "cp in/data $FARCAST_OUTPUT_DIR/model"}
    show = {"inputs": {"model": "step://fit/model"}, "run": "cat model"}
    farcast.job_file(
        steps={"prep": f"{signals.wait()}; echo rows > $FARCAST_OUTPUT_DIR/data", "fit": fit, "show": show}
    )
    refusal = farcast("run", status=2).stderr
    assert ("this is for the step `fit`" in refusal, "add `-y`" in refusal, farcast.jobs()) == (True, True, [])
    pipeline = farcast.submit("-y")
    assert cloud.asked == []
    signals.send()
    farcast("wait", pipeline)
    assert (farcast("logs", pipeline).stdout, len(cloud.machines), cloud.existing()) == ("[show] rows\n", 1, [])


def test_any_step_reports_its_failure_and_only_the_last_its_success(farcast, inbox):
    inbox.subscribe(email=None, when=["finished", "failed"])
    farcast.job_file(name="flow", steps={"a": "true", "b": "false", "c": {"needs": "a", "run": "true"}})
    farcast("run", status=1)
    told = [(re.search(r"flow\.\w", subject)[0], "failed" in subject) for _, subject in inbox.subjects()]
    assert sorted(told) == [("flow.b", True), ("flow.c", False)]


def test_the_example_reports_the_same_here_and_on_hosts(farcast, ssh_target):
    farcast.copy_example("pipeline")
    reports = []
    for target in ("local", ssh_target):
        farcast("run", "--on", target)
        reports.append(json.loads((farcast.project / "results/report.json").read_text()))
    assert reports[0] == reports[1]
    assert reports[0]["accuracy"] > 0.9
    assert yaml.safe_load(farcast("convert", ".").stdout)["steps"].keys() == rows(farcast).keys()
