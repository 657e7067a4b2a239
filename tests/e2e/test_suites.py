"""`farcast suite`."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import farcast as api
from driver import eventually


def write_suite(farcast, *tests):
    return farcast.write("tests.yaml", yaml.safe_dump(list(tests), sort_keys=False)).name


def run_suite(farcast, *arguments, status=0):
    report = json.loads(farcast("suite", "--json", *arguments, status=status).stdout)
    return {test["name"]: test for test in report["tests"]}


def verdicts(tests):
    return {name: test["verdict"] for name, test in tests.items()}


@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_the_example_trains_on_four_nodes_and_survives_a_killed_one(farcast, ray_hosts):
    farcast.copy_example("xgboost-suite")
    names = ("train_small", "ft_small_elastic")
    only = [f"--only={name}" for name in names]
    tests = run_suite(farcast, "xgboost_tests.yaml", "--on", "four", "--smoke", "--parallel", "2", *only, status=None)
    logs = "".join(f"{test['reason']}\n{test['log_tail']}" for test in tests.values())
    assert verdicts(tests) == dict.fromkeys(names, "passed"), logs
    trained, elastic = tests.values()
    assert min(trained["results"]["accuracy"], elastic["results"]["accuracy"]) > 0.9
    assert "learner" in json.loads(Path(trained["artifacts"]["model"]).read_text())
    assert elastic["results"]["replaced"] == 1


@pytest.mark.thorough
def test_with_use_connect_the_script_runs_here_and_its_files_are_kept(farcast, ssh_target):
    code = "import json, os, ray; where = lambda: os.uname().nodename; there = ray.get(ray.remote(where).remote())\n"
    farcast.write("connect.py", code + 'json.dump({where(): there}, open(os.environ["TEST_OUTPUT_JSON"], "w"))')
    run = {"use_connect": True, "script": "python connect.py", "results": "out.json", "timeout": 170}
    (test,) = run_suite(farcast, write_suite(farcast, {"name": "a", "run": run}), "--on", ssh_target).values()
    assert test["results"]["client"].startswith("node")


def test_the_reports_tell_a_failed_test_from_failed_infrastructure(farcast, signals):
    is_fixed = f"test -e {signals.folder}/fixed"
    file = write_suite(
        farcast,
        {"name": "good", "run": """echo '{"loss": 0.5, "odd": NaN}' > $TEST_OUTPUT_JSON""", "test": {"group": "a"}},
        {"name": "wrong", "run": f"printf 'bad <value>\\033[0m\\0'; {is_fixed} || exit 3"},
        {"name": "slow", "timeout": 3, "setup": f"{is_fixed} || sleep 3.2", "run": f"{is_fixed} || sleep 100"},
        {"name": "unbuilt", "setup": is_fixed, "run": "true"},
        {"name": "unprepared", "prepare": f"{is_fixed} || sleep 100", "prepare_timeout": 3, "run": "true"},
        {"name": "garbled", "run": f"{is_fixed} || echo '{{' > $TEST_OUTPUT_JSON"},
    )
    tests = run_suite(farcast, file, "-j", "3", "--junit", "out/junit.xml", status=1)
    assert list(verdicts(tests).values()) == [
        "passed",
        "failed",
        "timed_out",
        "infrastructure",
        "infrastructure",
        "failed",
    ]
    assert (tests["good"]["results"], tests["wrong"]["exit_code"]) == ({"loss": 0.5, "odd": None}, 3)
    cases = {case.get("name"): case for case in ElementTree.parse(farcast.project / "out/junit.xml").iter("testcase")}
    assert cases["wrong"].find("failure").text == "bad <value>"
    assert "setup exited with status 1" in cases["unbuilt"].find("error").get("message")
    assert [(row["kind"], row["state"]) for row in farcast.jobs()] == [("suite", "failed")]
    farcast("suite", file, "--only", "un*", status=125)
    signals.send("fixed")
    again = run_suite(farcast, file, "--failed", "prepare_timeout=60")
    assert verdicts(again) == {"unbuilt": "passed", "unprepared": "passed"}
    assert "Nothing to run" in farcast("suite", file, "--failed").stderr


def test_tests_that_need_the_same_cluster_share_it_but_not_their_results(farcast, ssh_target, signals):
    shared = {"nodes": 2, "setup": signals.note("setup")}
    entry = {"results": "metrics.json", "artifacts": {"the log": "my log.txt"}}
    file = write_suite(
        farcast,
        shared | {"name": "a", "test": entry, "run": "echo '{\"n\": 1}' > $TEST_OUTPUT_JSON; echo hi > 'my log.txt'"},
        {"name": "b", "run": "true"},
        shared | {"name": "c", "test": entry, "run": "true"},
    )
    tests = run_suite(farcast, file, "--on", ssh_target)
    assert tests["a"]["cluster"] == tests["c"]["cluster"] != tests["b"]["cluster"]
    assert signals.notes() == ["setup", "setup"]
    assert (tests["a"]["results"], Path(tests["a"]["artifacts"]["the log"]).read_text()) == ({"n": 1}, "hi\n")
    assert (tests["c"]["results"], tests["c"]["artifacts"]) == ({}, {})


@pytest.mark.parametrize(("idle", "left"), [(None, []), ("10m", ["running"])])
def test_rented_machines_are_shared_and_stay_only_if_the_tests_say_so(farcast, new_cloud, idle, left):
    cloud = new_cloud("gcp")
    file = write_suite(farcast, *({"name": name, "run": "true", "idle_timeout": idle} for name in "ab"))
    assert "add `-y`" in farcast("suite", file, "--on", "gcp", status=2).stderr
    farcast("suite", file, "--on", "gcp", "-y")
    assert (len(cloud.machines), cloud.states()) == (1, left)


def test_a_batch_system_gets_its_nodes_back(farcast, slurm_target):
    file = write_suite(
        farcast, *({"name": name, "run": """echo "{\\"id\\": $SLURM_JOB_ID}" > $TEST_OUTPUT_JSON"""} for name in "ab")
    )
    tests = run_suite(farcast, file, "--on", slurm_target)
    assert tests["a"]["results"]["id"] == tests["b"]["results"]["id"]
    assert json.loads(farcast("clusters", "--json").stdout) == []


def test_smoke_repeated_unstable_and_long_running_tests_from_python(farcast):
    note = 'echo "{\\"smoke\\": $IS_SMOKE_TEST, \\"last_update\\": $(date +%s)}" > $TEST_OUTPUT_JSON'
    endless = {"timeout": 4, "test": {"long_running": True, "heartbeat_timeout": 60, "results": "r.json"}}
    file = write_suite(
        farcast,
        {"name": "twice", "run": "false", "test": {"repeat": 2, "smoke": {"run": note}}},
        {"name": "flaky", "run": "false", "test": {"stable": False}},
        {"name": "endless", "run": f"{note}; sleep 100", **endless},
        {"name": "stuck", "run": """echo '{"last_update": 5}' > r.json; sleep 100""", **endless},
    )
    with api.Client(farcast.home) as client:
        report = client.suite(farcast.project / file, only=["twice", "flaky", "end*"], smoke=True, parallel=4)
        stuck = client.suite(farcast.project / file, only="stuck")
    assert [(test.name, test.verdict) for test in report.tests] == [
        ("twice#1", "passed"),
        ("twice#2", "passed"),
        ("flaky", "failed"),
        ("endless", "passed"),
    ]
    assert (report.exit_status, report.tests[0].results["smoke"]) == (0, 1)
    assert stuck.exit_status == 1
    assert "old at its end" in stuck.tests[0].reason


def test_a_terminal_shows_a_live_table_and_ctrl_c_cancels(farcast):
    file = write_suite(farcast, {"name": "first", "run": "sleep 100"}, {"name": "second", "run": "true"})
    farcast.env["TERM"] = "xterm"
    terminal = farcast.terminal("suite", file)
    terminal.expect(r"first +running .* run *\S*\s+\S*second +waiting")
    assert eventually(lambda: farcast.jobs())[0]["state"] == "running"
    terminal.sendintr()
    terminal.expect("2 cancelled")
    terminal.read()
    assert terminal.wait() == 130
    assert farcast.jobs()[0]["state"] == "cancelled"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--only", "frist"], "Did you mean `first`?"),
        (["--failed"], "has not been run"),
        (["--on", "nowhere"], "there is no target `nowhere`"),
        (["secrets=[ABSENT]"], "needs the secret ABSENT"),
    ],
)
def test_bad_input_launches_nothing(farcast, arguments, complaint):
    file = write_suite(farcast, {"name": "first", "run": "true"}, {"name": "second", "run": "true"})
    assert complaint in farcast("suite", file, *arguments, status=2).stderr
    assert farcast.jobs() == []


def test_the_advice_to_run_it_again_shows_no_secret(farcast):
    said = farcast(
        "suite", write_suite(farcast, {"name": "a", "run": "false"}), "secrets.KEY=hidden-1", status=1
    ).stderr
    assert ("secrets.KEY=... --failed" in said, "hidden-1" in said) == (True, False)


def killed_suite(farcast, signals, *arguments, second=None):
    """Kills the suite's command while its first test runs. That test leaves results that are not JSON."""
    garbled = f"{signals.note('first')}; {signals.wait()}; echo '{{' > $TEST_OUTPUT_JSON"
    reads = signals.note("second $(cat second/data)")
    farcast.write("first/data", "unused")
    farcast.write("second/data", "frozen")
    file = write_suite(
        farcast,
        {"name": "first", "workdir": "first", "run": garbled},
        {"name": "second", "inputs": {"second": "second"}, "workdir": "first", "run": reads} | (second or {}),
    )
    command = farcast.start("suite", file, *arguments)
    eventually(signals.notes)
    command.kill()
    command.wait()
    return farcast.jobs()[0]["id"]


def reported(farcast, suite):
    report = json.loads((farcast.project / "farcast-outputs" / suite / "report.json").read_text())
    return [test["verdict"] for test in report["tests"]]


def test_wait_carries_a_killed_suite_on_with_its_frozen_files_which_gc_keeps(farcast, ssh_target, signals):
    suite = killed_suite(farcast, signals, "--on", ssh_target, "--junit", "ci/junit.xml")
    farcast.write("second/data", "edited")
    (farcast.project / "tests.yaml").unlink()
    farcast("gc", "--older-than", "0s", "-y")
    signals.send()
    farcast("wait", suite, status=1)
    assert signals.notes() == ["first", "second frozen"]
    assert [(test["name"], test["state"]) for test in farcast.trials(suite)] == [
        ("first", "failed"),
        ("second", "succeeded"),
    ]
    assert reported(farcast, suite) == ["failed", "passed"]
    assert 'name="second"' in (farcast.project / "ci/junit.xml").read_text()


def test_listings_alone_carry_a_killed_suite_on_and_run_each_test_once(farcast, signals):
    suite = killed_suite(farcast, signals)
    signals.send()

    def has_ended():
        listings = [farcast.start("jobs") for _ in range(2)]
        assert [listing.wait() for listing in listings] == [0, 0]
        return (farcast.project / "farcast-outputs" / suite / "junit.xml").exists()

    eventually(has_ended)
    assert (signals.notes(), reported(farcast, suite)) == (["first", "second frozen"], ["failed", "passed"])


def test_a_killed_suite_that_is_cancelled_starts_no_more_tests_and_reports(farcast, signals):
    suite = killed_suite(farcast, signals)
    farcast("cancel", suite)
    assert (signals.notes(), reported(farcast, suite)) == (["first"], ["cancelled", "cancelled"])


def test_a_killed_suite_waits_for_a_command_that_has_its_secret(farcast, signals):
    farcast.env["KEY"] = "of some length"
    suite = killed_suite(farcast, signals, second={"secrets": ["KEY"]})
    del farcast.env["KEY"]
    signals.send()
    assert "needs the secret KEY" in farcast("wait", suite, status=2).stderr
    farcast("wait", suite, status=1, env={"KEY": "of some length"})
    assert reported(farcast, suite) == ["failed", "passed"]


@pytest.mark.parametrize(("options", "verdict", "rented"), [(["-y"], "passed", 1), ([], "infrastructure", 0)])
def test_a_later_command_rents_for_a_suite_only_with_its_consent(farcast, new_cloud, signals, options, verdict, rented):
    cloud = new_cloud("gcp")
    suite = killed_suite(farcast, signals, *options, second={"target": "gcp", "run": "true"})
    signals.send()
    farcast("wait", suite, status=1)
    assert (reported(farcast, suite)[1], len(cloud.machines), cloud.existing()) == (verdict, rented, [])


def test_a_tender_carries_a_killed_suite_on(farcast, signals):
    suite = killed_suite(farcast, signals)
    signals.send()
    with api.Client(farcast.home) as client:
        tender = client.tender()
        eventually(lambda: tender.tend() or not client.group(suite).status(refresh=False).active)
    assert (signals.notes(), reported(farcast, suite)) == (["first", "second frozen"], ["failed", "passed"])
