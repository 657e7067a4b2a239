"""What every kind of target must do with a job that is left to run."""

import json

import pytest

from driver import eventually, files_in

AWKWARD = {
    "SUBSTITUTION": "$(touch pwned) `id` ${HOME}",
    "QUOTES": """it's "quoted" \\ back""",
    "LINES": "one\ntwo\n",
    "UNICODE": "żółć 日本語 🎉",
    "EMPTY": "",
    "SPACES": "  a  b  ",
}


def test_dependencies_are_installed_on_every_node_and_their_versions_recorded(farcast, target, index):
    script = "python -c 'import tiny; print(tiny.VERSION)' > $FARCAST_OUTPUT_DIR/$FARCAST_NODE_RANK"
    farcast.job_file(dependencies=["tiny"], env=index.variables, nodes=2, run=script)
    farcast("run", "--on", target)
    assert list(farcast.outputs().values()) == ["1.0\n"] * 2
    assert farcast.status()["versions"]["packages"] == {"base": "1.0", "tiny": "1.0"}


def test_links_and_closed_folders_among_the_outputs_arrive_as_their_content(farcast, target):
    links = "ln -s ../ck out/best; ln ck/m $FARCAST_OUTPUT_DIR/m; ln -s nowhere out/dangling; chmod 644 out/closed"
    script = f"mkdir -p ck out/closed; echo $FARCAST_JOB_ID | tee out/closed/m > ck/m; {links}"
    farcast.job_file(outputs={"out": "./results/{job_id}", "cks": "./typo"}, run=script)
    said, job = farcast("run", "--on", target).stderr, farcast.status()["id"]
    assert files_in(farcast.project / "results" / job) == {"best/m": f"{job}\n", "closed/m": f"{job}\n"}
    assert farcast.outputs() == {"m": f"{job}\n"}
    assert ("out/dangling is a link to" in said, "`cks` matched nothing. The nearest path" in said) == (True, True)


def test_an_output_with_every_follows_the_run(farcast, target, signals):
    farcast.job_file(
        outputs={"out": {"to": "./results", "every": 1}}, run=f"mkdir out; echo 1 > out/a.log; {signals.wait()}"
    )
    command = farcast.start("run", "--on", target)
    eventually(lambda: (farcast.project / "results/a.log").exists())
    signals.send()
    assert (command.wait(), files_in(farcast.project / "results")) == (0, {"a.log": "1\n"})


def test_output_and_exit_status_come_back(farcast, target):
    farcast.job_file(run=r"printf 'out\r\xff\x00'; echo err >&2; exit 7")
    done = farcast("run", "--on", target, status=7, text=False)
    assert done.stdout == b"out\r\xff\x00"
    assert "err\n" in done.stderr
    assert "run exited with status 7" in done.stderr
    status = farcast.status()
    assert (status["state"], status["exit_code"], status["target"], status["attempts"]) == ("failed", 7, target, 1)
    assert farcast("logs", "last", text=False).stdout == done.stdout
    farcast("wait", "last", status=7)


def test_a_detached_job_is_waited_for_and_its_outputs_fetched(farcast, target, signals):
    farcast.job_file(
        name="trial", outputs={"out": "./results"}, run=f"echo up; {signals.wait()}; mkdir out; echo 1 > out/a"
    )
    job = farcast.submit("--on", target)
    farcast.await_state(job, "running")
    assert "wait" in farcast("pull", job, status=2).stderr
    signals.send()
    assert farcast.await_state("trial", "succeeded")["outputs"] == "waiting"
    assert f"farcast wait {job}" in farcast("jobs").stderr
    farcast("wait", job[:4])
    assert files_in(farcast.project / "results") == {"a": "1\n"}
    assert farcast.status()["outputs"] == "delivered"


def test_values_arrive_byte_for_byte(farcast, target):
    text = f"env: {json.dumps(AWKWARD, ensure_ascii=False)[:-1]}, VERSION: 3.10, ANSWER: no, CODE: 007}}\n"
    farcast.write("farcast.yaml", text + "run: python3 -c 'import json, os; print(json.dumps(dict(os.environ)))'\n")
    env = json.loads(farcast("run", "--on", target, "env.LATE=1.50").stdout)
    expected = AWKWARD | {"VERSION": "3.10", "ANSWER": "no", "CODE": "007", "LATE": "1.50"}
    assert {name: env[name] for name in expected} == expected


def test_a_command_keeps_its_arguments(farcast, target):
    words = ["a b", "$HOME", "it's", "", "*", "--on", "k=v", "--", "x\ny"]
    done = farcast(
        "run", "--on", target, "--", "python3", "-c", "import sys, json; print(json.dumps(sys.argv[1:]))", *words
    )
    assert json.loads(done.stdout) == words


def test_secrets_reach_the_job_and_nothing_else(farcast, target, word):
    stored, exported = f"stored-{word}", f"exported-{word}"
    farcast("secrets", "set", "TOKEN", input=stored + "\n")
    split = 'printf %s "${TOKEN:0:9}"; sleep 0.2; echo "${TOKEN:9}"'
    # The search runs twice. The first time, it must find a file and a command line that were planted for it.
    search = """
root=$(cd "$FARCAST_OUTPUT_DIR/../../../.." && pwd -P)
search() { grep -rlsF -f <(echo "$TOKEN"; echo "$KEY") "$root" /proc/[0-9]*/cmdline || true; }
echo "$TOKEN" > "$root/jobs/planted"
bash -c 'kill -STOP $$' "$KEY" & planted=$!
until grep -q 'State:.T' /proc/$planted/status; do sleep 0.02; done
found=$(search); found=${found//"$root/"}; echo "${found//"/$planted/"//PID/}"
rm "$root/jobs/planted"; kill -KILL $planted; wait $planted || true
echo removed; search
"""
    farcast.job_file(secrets=["TOKEN", "KEY"], run=f'{split}; echo "$KEY" >&2; echo ${{#TOKEN}}{search}')
    done = farcast("run", "--on", target, env={"KEY": exported})
    assert done.stdout.splitlines() == ["***", str(len(stored)), "jobs/planted", "/proc/PID/cmdline", "removed"]
    assert word not in done.stderr
    assert [name for name, text in files_in(farcast.home).items() if word in text] == ["secrets/TOKEN"]


def test_setup_runs_once_and_again_when_it_has_to(farcast, target):
    farcast.write("requirements.txt", "a")
    farcast.job_file(setup="echo setting up; date +%N > built", run="test -s built; cat code")

    # A pod's workspace lasts only as long as the pod does.
    warm = ["-c", "warm"] if farcast.targets.get(target, {}).get("type") == "kubernetes" else []

    def sets_up(code, *arguments):
        farcast.write("code", code)
        lines = farcast("run", "--on", target, *warm, *arguments).stdout.splitlines()
        assert lines[-1] == code
        return "setting up" in lines

    assert sets_up("v1")
    assert not sets_up("v2")
    farcast.write("requirements.txt", "b")
    assert sets_up("v2")
    assert sets_up("v3", "--setup")


def test_a_failed_setup_stops_the_job_and_is_tried_again(farcast, target):
    farcast.job_file(setup='echo setting up; test -n "$FIXED" || exit 4', run="echo ran")
    done = farcast("run", "--on", target, status=4)
    assert done.stdout == "setting up\n"
    assert "setup exited with status 4" in done.stderr
    assert farcast("run", "--on", target, "env.FIXED=1").stdout == "setting up\nran\n"


def test_inputs_are_placed_and_later_edits_change_nothing(farcast, target, signals, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows").write_text("rows\n")
    (tmp_path / "one").write_text("one\n")
    farcast.write("code", "old\n")
    farcast.write("doomed", "here\n")
    inputs = {"data": str(tmp_path / "data"), "conf/one": str(tmp_path / "one")}
    farcast.job_file(inputs=inputs, run=f"{signals.wait()}; cat code data/rows conf/one; ls")
    first = farcast.submit("--on", target)
    farcast.write("code", "new\n")
    (farcast.project / "doomed").unlink()
    (tmp_path / "data/rows").write_text("more\n")
    second = farcast.submit("--on", target)
    signals.send()
    farcast("wait", first, second)
    old = ["old", "rows", "one", "code", "conf", "data", "doomed", "farcast.yaml"]
    assert farcast("logs", first).stdout.split() == old
    assert farcast("logs", second).stdout.split() == ["new", "more", "one", "code", "conf", "data", "farcast.yaml"]
    assert farcast("rerun", first).stdout.split() == old


def test_nodes_know_each_other_and_start_together(farcast, target, signals):
    farcast.write(
        "meet.py",
        """
import os, socket, time
env = os.environ
rank, address = env["FARCAST_NODE_RANK"], (env["MASTER_ADDR"], int(env["MASTER_PORT"]))
assert (env["PET_NODE_RANK"], env["PET_NNODES"], env["PET_MASTER_PORT"]) == (rank, "2", env["MASTER_PORT"])
assert env["FARCAST_NODE_IPS"].splitlines()[0] == address[0] and env["FARCAST_NODE_IPS"].count("\\n") == 1
if rank == "0":
    print(socket.create_server(("", address[1])).accept()[0].recv(99).decode())
else:
    while (link := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    link.sendall(b"hello from 1 of " + env["FARCAST_NUM_NODES"].encode())
    print("sent", end="")
""",
    )
    farcast.job_file(
        nodes=2,
        setup=f"sleep 0.$((FARCAST_NODE_RANK * 5)); {signals.note('setup')}",
        run=f"{signals.note('run')}; python3 meet.py",
    )
    assert sorted(farcast("run", "--on", target).stdout.splitlines()) == ["[0] hello from 1 of 2", "[1] sent"]
    assert signals.notes()[-2:] == ["run", "run"]
    assert farcast("logs", "last", "--node", "1").stdout == "sent"


def test_run_on_first_runs_the_script_once(farcast, target):
    farcast.job_file(nodes=2, run_on="first", run="echo $FARCAST_NODE_RANK $(wc -l < $FARCAST_HOSTFILE)")
    assert farcast("run", "--on", target).stdout == "[0] 0 2\n"


def test_nodes_never_overwrite_each_other(farcast, target):
    """Nodes of a batch system share their workspace, so there only FARCAST_OUTPUT_DIR is each node's own."""
    shared = farcast.targets.get(target, {}).get("type") in ("slurm", "pbs")
    own = "$FARCAST_OUTPUT_DIR" if shared else "out"
    script = "mkdir -p out; echo same > out/same; "
    script += f"echo $FARCAST_NODE_RANK | tee {own}/differs > out/own$FARCAST_NODE_RANK"
    farcast.job_file(nodes=2, outputs={"out": "./results"}, run=script)
    assert "node-1/differs" in farcast("run", "--on", target).stderr
    expected = {"same": "same\n", "differs": "0\n", "node-1/differs": "1\n", "own0": "0\n", "own1": "1\n"}
    assert files_in(farcast.project / "results") | farcast.outputs() == expected


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_retry_finds_the_checkpoint(farcast, target, signals, nodes):
    script = f"echo $FARCAST_ATTEMPT >> $FARCAST_OUTPUT_DIR/seen; {signals.meet(nodes)}; (( FARCAST_ATTEMPT == 2 ))"
    farcast.job_file(nodes=nodes, retry=3, run=script)
    assert "Attempt 1 failed" in farcast("run", "--on", target).stderr
    assert farcast.status()["attempts"] == 2
    assert farcast.outputs() == {"seen": "1\n2\n"}


def test_the_tail_of_a_log_can_be_followed(farcast, target, signals):
    farcast.job_file(run=f"seq 1000; {signals.wait()}; echo last")
    job = farcast.submit("--on", target)
    farcast.await_log(job, "1000\n")
    follower = farcast.start("logs", "-f", "--tail", "2", job)
    assert [follower.stdout.readline(), follower.stdout.readline()] == ["999\n", "1000\n"]
    signals.send()
    assert follower.stdout.read() == "last\n"
    assert follower.wait() == 0
    assert farcast("logs", job, "--tail", "2").stdout == "1000\nlast\n"


def test_a_cluster_is_set_up_used_and_torn_down(farcast, target, signals):
    farcast.job_file(
        setup="echo built > marker; echo setting up", run="cat marker; pwd", teardown=signals.note("bye $(cat marker)")
    )
    assert farcast("up", "-c", "dev", "--on", target).stdout == "setting up\n"
    built, workspace = farcast("run", "-c", "dev").stdout.splitlines()
    assert built == "built"
    assert farcast("ssh", "dev", "--", "pwd").stdout == f"{workspace}\n"
    assert [(one["name"], one["target"]) for one in json.loads(farcast("clusters", "--json").stdout)] == [
        ("dev", target)
    ]
    farcast("down", "dev", status=2)
    assert signals.notes() == []
    farcast("down", "dev", "-y")
    assert signals.notes() == ["bye built"]
    assert json.loads(farcast("clusters", "--json").stdout) == []
    farcast("run", "--on", target, "setup=null", "--", "test", "!", "-e", workspace)
