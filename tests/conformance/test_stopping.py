"""What every kind of target must do when a job ends early, and afterwards."""

import signal

from driver import SAVES_ON_TERM, eventually, processes


def escapists(word):
    """Starts three processes that try to outlive the job, and waits until they have."""
    sleep = f"exec -a {word} sleep 1000"
    return (
        f"setsid bash -c 'touch a; {sleep}' >/dev/null 2>&1 &\n"
        f"( (touch b; {sleep}) & )\n"
        f"env -i setsid bash -c \"trap '' TERM; touch c; {sleep}\" &\n"
        "until [[ -e a && -e b && -e c ]]; do sleep 0.02; done\n"
    )


def test_nothing_outlives_a_job_that_succeeds(farcast, target, word):
    farcast.job_file(grace=0.5, run=escapists(word))
    farcast("run", "--on", target)
    assert processes(word) == []


def test_cancel_warns_then_kills_and_keeps_the_outputs(farcast, target, word):
    farcast.job_file(grace=4, run=escapists(word) + SAVES_ON_TERM)
    job = farcast.submit("--on", target)
    farcast.await_log(job, "ready")
    eventually(lambda: len(processes(word)) == 3)
    farcast("cancel", job)
    assert processes(word) == []
    assert farcast.status()["state"] == "cancelled"
    assert farcast.outputs() == {"state": "saved\n"}
    farcast("wait", job, status=130)


def test_a_timeout_needs_no_client(farcast, target, word, signals):
    farcast.job_file(timeout=6, grace=4, run=f"{escapists(word)}{signals.note('escaped')}\n{SAVES_ON_TERM}")
    job = farcast.submit("--on", target)
    eventually(signals.notes)
    eventually(lambda: not processes(word))
    farcast("wait", job, status=124)
    assert farcast.status()["state"] == "timed_out"
    assert farcast.outputs() == {"state": "saved\n"}


def test_one_failing_node_stops_the_others_without_a_client(farcast, target, word, signals):
    fails = f"{signals.wait()}; echo partial > $FARCAST_OUTPUT_DIR/log; kill -SEGV $$"
    farcast.job_file(nodes=2, run=f"if (( FARCAST_NODE_RANK )); then {fails}; else exec -a {word} sleep 1000; fi")
    job = farcast.submit("--on", target)
    eventually(lambda: processes(word))
    signals.send()
    eventually(lambda: not processes(word))
    farcast("wait", job, status=128 + signal.SIGSEGV)
    reason = farcast.status()["reason"]
    assert reason.startswith("node 1 (")
    assert "SIGSEGV" in reason
    assert farcast.outputs() == {"log": "partial\n"}


def test_a_killed_client_leaves_the_job_running(farcast, target, signals):
    farcast.job_file(
        run=f"{signals.note('ran')}; echo ready; {signals.wait()}; echo done | tee $FARCAST_OUTPUT_DIR/result"
    )
    client = farcast.start("run", "--on", target)
    assert client.stdout.readline() == "ready\n"
    client.kill()
    client.wait()
    signals.send()
    farcast("wait", "last")
    assert farcast("logs", "last").stdout == "ready\ndone\n"
    assert farcast.outputs() == {"result": "done\n"}
    assert signals.notes() == ["ran"]


def test_sigterm_without_a_terminal_cancels(farcast, target):
    farcast.job_file(run=SAVES_ON_TERM)
    client = farcast.start("run", "--on", target)
    assert client.stdout.readline() == "ready\n"
    client.terminate()
    assert client.wait() == 130
    assert farcast.status()["state"] == "cancelled"
    assert farcast.outputs() == {"state": "saved\n"}


def test_a_job_stalls_only_once_the_logs_and_outputs_of_all_nodes_are_silent(farcast, target):
    script = """
    [ $FARCAST_ATTEMPT = 1 ] || exit 0
    if [ $FARCAST_NODE_RANK = 1 ]; then
      for n in 1 2 3 4 5 6; do echo $n >> $FARCAST_OUTPUT_DIR/steps; sleep 0.5; done
      echo still at work
    fi
    sleep 600
    """
    farcast.job_file(nodes=2, stall_timeout="2s", retry=2, run=script)
    done = farcast("run", "--on", target)
    assert "still at work" in done.stdout
    assert "its log and outputs were silent for 2s, which is its `stall_timeout`" in done.stderr
    assert farcast.status()["attempts"] == 2
