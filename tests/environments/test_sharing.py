"""One build serves many jobs, no job changes another's, and what a purge takes is built again."""

import threading

import pytest

from driver import eventually

VERSION = "python -c 'import tiny; print(tiny.VERSION)'"


@pytest.fixture
def host(farcast, shared_hosts, word):
    """One host as the target `one`."""
    farcast.add_target("one", type="ssh", hosts=[shared_hosts[0].name], root=f"~/{word}")
    return shared_hosts[0]


@pytest.fixture
def built(host, word):
    """Lists the host's shared environments."""
    return lambda: host.run(f"ls -d ~/{word}/environments/built/env-* 2>/dev/null || :").split()


def test_jobs_that_start_together_wait_for_one_build(farcast, host, index, built, signals):
    may_download = threading.Event()
    index.on_download = lambda name: name.startswith("tiny") and may_download.wait(60)
    farcast.job_file(dependencies=["tiny"], env=index.variables, run=f"{signals.meet(4)}; {VERSION}")
    jobs = [farcast.submit("--on", "one") for _ in range(4)]
    for job in jobs:
        farcast.await_reason(job, "building its environment")
    may_download.set()
    farcast("wait", *jobs)
    assert [farcast("logs", job).stdout for job in jobs] == ["1.0\n"] * 4
    assert (len(built()), index.count("tiny"), index.count("uv")) == (1, 1, 1)


def test_an_edit_builds_nothing_and_a_new_package_downloads_only_itself(farcast, host, index, built):
    farcast.job_file(dependencies="requirements.txt", env=index.variables, run=f"{VERSION}; tiny")
    farcast.write("requirements.txt", "tiny\n")
    assert farcast("run", "--on", "one").stdout == "1.0\ntiny 1.0\n"
    farcast.write("train.py", "edited")
    assert "Building" not in farcast("run", "--on", "one").stderr
    farcast.write("requirements.txt", "tiny\nother\n")
    farcast("run", "--on", "one", "--", "python", "-c", "import other")
    assert (len(built()), index.count("tiny"), index.count("other")) == (2, 1, 1)


@pytest.mark.parametrize("install", ["pip install --user", "python -m pip install", "uv pip install --system"])
def test_what_a_setup_installs_changes_no_other_job(farcast, host, index, signals, install):
    index.add("tiny", "2.0")
    job = {"dependencies": ["tiny==1.0"], "env": index.variables}
    farcast.job_file(**job, run=f"echo ready; {signals.wait()}; {VERSION}")
    farcast.await_log(first := farcast.submit("--on", "one"), "ready")
    farcast.job_file(**job, setup=f"{install} -q tiny==2.0", run=VERSION)
    assert farcast("run", "--on", "one").stdout.splitlines()[-1] == "2.0"
    assert farcast.status()["versions"]["packages"]["tiny"] == "2.0"
    signals.send()
    farcast("wait", first)
    assert farcast("logs", first).stdout == "ready\n1.0\n"
    assert host.run("ls -d ~/.local/lib 2>/dev/null || :") == ""


def test_a_job_without_a_setup_does_not_get_what_an_earlier_setup_installed(farcast, host, index):
    index.add("tiny", "2.0")
    job = {"dependencies": ["tiny==1.0"], "env": index.variables, "run": VERSION}
    farcast.job_file(**job, setup="pip install -q tiny==2.0")
    assert farcast("run", "--on", "one").stdout.splitlines()[-1] == "2.0"
    farcast.job_file(**job)
    assert farcast("run", "--on", "one").stdout == "1.0\n"


@pytest.mark.parametrize(
    "purge",
    [
        "find environments -path '*/tiny/*' -name data.txt -delete",
        "rm -r environments/built/uv-*/uv environments/built/env-*/pyvenv.cfg",
        "rm -rf environments",
        "find workspaces -name pyvenv.cfg -delete",
    ],
)
def test_what_a_purge_has_taken_is_built_again(farcast, host, index, word, purge):
    read = 'python -c \'import tiny; print(open(tiny.__path__[0] + "/data.txt").read(), end="")\''
    farcast.job_file(dependencies=["tiny"], env=index.variables, run=read)
    farcast("run", "--on", "one")
    host.run(f"cd {word} && {purge}")
    assert farcast("run", "--on", "one").stdout == "data\n"


def test_a_build_that_was_killed_is_not_taken_for_whole(farcast, host, index, word):
    may_download = threading.Event()
    index.on_download = lambda name: name.startswith("tiny") and may_download.wait(60)
    farcast.job_file(dependencies=["tiny"], env=index.variables, run=VERSION)
    job = farcast.submit("--on", "one")
    eventually(lambda: index.count("tiny"))
    host.run(f"kill -KILL $(cat {word}/jobs/{job}-1-0/pid)")
    farcast("wait", job, status=125)
    may_download.set()
    assert farcast("run", "--on", "one").stdout == "1.0\n"


def test_doctor_shows_the_environments_and_gc_frees_those_that_no_job_uses(farcast, host, index, built, signals):
    farcast.job_file(dependencies=["other"], env=index.variables, run="true")
    farcast("run", "--on", "one")
    farcast.job_file(dependencies=["tiny"], env=index.variables, run=f"echo ready; {signals.wait()}; {VERSION}")
    farcast.await_log(job := farcast.submit("--on", "one"), "ready")
    assert "2 environments, " in farcast("doctor", "one").stdout
    farcast("gc", "--older-than", "0s", "--yes")
    assert len(built()) == 1
    signals.send()
    farcast("wait", job)
    assert farcast("logs", job).stdout == "ready\n1.0\n"
    farcast("gc", "--older-than", "0s", "--yes")
    assert built() == []


def test_the_trials_of_a_sweep_share_one_build(farcast, host, index, built):
    farcast.job_file(dependencies=["tiny"], env=index.variables, run=f"{VERSION} > $FARCAST_OUTPUT_DIR/version")
    farcast("sweep", "env.SEED=1,2,3,4", "--parallel", "2", "--on", "one")
    assert [path.read_text() for path in farcast.project.glob("farcast-outputs/*/*/version")] == ["1.0\n"] * 4
    assert len(built()) == 1


@pytest.mark.parametrize("job", [{"dependencies": ["tiny"]}, {"dependencies": [], "setup": "pip install -q tiny"}])
def test_a_rerun_gets_the_versions_of_the_first_run_on_another_host_too(farcast, host, shared_hosts, index, word, job):
    farcast.add_target("two", type="ssh", hosts=[shared_hosts[1].name], root=f"~/{word}")
    farcast.job_file(**job, env=index.variables, run=VERSION)
    farcast("run", "--on", "one")
    first = farcast.status()["id"]
    assert ["tiny", "1.0"] in [line.split() for line in farcast("jobs", first).stdout.splitlines()]
    index.add("tiny", "2.0")
    assert farcast("rerun", first, "--on", "two").stdout == "1.0\n"
    assert farcast("run", "--on", "two").stdout == "2.0\n"


def test_the_nodes_of_a_job_get_the_same_versions(farcast, host, shared_hosts, index, word):
    farcast.job_file(
        dependencies=["tiny"], env=index.variables, run=f"{VERSION} > $FARCAST_OUTPUT_DIR/$FARCAST_NODE_RANK"
    )
    farcast("run", "--on", "one")
    index.add("tiny", "2.0")
    farcast.add_target("both", type="ssh", hosts=[one.name for one in shared_hosts], root=f"~/{word}")
    farcast("run", "--on", "both", "nodes=2")
    first, second = farcast.outputs().values()
    assert first == second


def test_a_shell_has_the_jobs_environment(farcast, host, index):
    farcast.job_file(dependencies=["tiny"], env=index.variables, run="true")
    farcast("run", "--on", "one")
    assert farcast("ssh", "last", "--", VERSION).stdout == "1.0\n"


def test_a_server_that_setup_starts_is_there_for_each_run_and_ends_with_it(farcast, host, word):
    setup = f"(exec -a {word}-server sleep 1000) >/dev/null 2>&1 &"
    farcast.job_file(setup=setup, run=f"pgrep -fc '^{word}-server'")
    for _ in range(2):
        assert farcast("run", "--on", "one").stdout == "1\n"
        assert host.run(f"pgrep -fc '^{word}-server' || :") == "0\n"
    assert "2 of 2 succeeded" in farcast("sweep", "env.SEED=1,2", "--parallel", "1", "--on", "one").stderr


def test_setup_runs_again_once_a_job_has_removed_what_it_made(farcast, host):
    farcast.job_file(setup="mkdir -p tools; echo made > tools/a", run="cat tools/a")
    farcast("run", "--on", "one", "--", "rm", "-r", "tools")
    done = farcast("run", "--on", "one")
    assert (done.stdout, "`setup` runs again, because tools" in done.stderr) == ("made\n", True)


def test_a_teardown_has_what_the_job_installed(farcast, host, index):
    job = {"dependencies": ["tiny"], "env": index.variables, "setup": "pip install -q other", "run": "true"}
    farcast.job_file(**job, teardown="python -c 'import tiny, other; print(\"both are there\")'")
    farcast("run", "--on", "one", "-c", "dev")
    assert "both are there" in farcast("down", "-y", "dev").stdout
