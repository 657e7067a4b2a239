"""The same from Python."""

import logging

import pytest

import farcast as api
from driver import eventually, files_in, processes
from farcast.store.jobs import Jobs


@pytest.fixture(autouse=True)
def _as_the_user(farcast, monkeypatch):
    monkeypatch.setenv("FARCAST_HOME", str(farcast.home))
    monkeypatch.chdir(farcast.project)


def test_run_wait_logs_pull_and_rerun(farcast, tmp_path):
    farcast.job_file(run=r"printf 'caf\xc3'; sleep 0.1; printf '\xa9 %s\nend' $V; echo $V > $FARCAST_OUTPUT_DIR/v")
    job = api.run("farcast.yaml", ["env.V=1"])
    assert list(job.logs(follow=True)) == ["café 1\n", "end"]
    status = job.wait()
    assert (status.state, status.exit_code, status.outputs) == ("succeeded", 0, "delivered")
    (delivery,) = job.pull(tmp_path / "copy")
    assert (delivery.files, files_in(delivery.destination)) == (1, {"v": "1\n"})
    again = job.rerun()
    assert again.wait().state == "succeeded"
    assert [status["id"] for status in farcast.jobs()] == [again.id, job.id]


def test_a_job_as_data_can_be_cancelled():
    job = api.run({"run": "echo up; sleep 999", "nodes": 2, "workdir": None})
    lines = job.logs(follow=True)
    assert sorted([next(lines), next(lines)]) == ["[0] up\n", "[1] up\n"]
    with pytest.raises(TimeoutError):
        job.wait(0.2)
    assert job.cancel().state == "cancelled"
    assert [line for line in lines if "up" in line] == []


def test_errors_are_exceptions_and_warnings_are_logged(caplog):
    with pytest.raises(api.FileError, match="Did you mean `nodes`") as raised:
        api.run({"run": "true", "node": 2})
    assert isinstance(raised.value, api.InputError)
    with caplog.at_level(logging.WARNING, "farcast"):
        api.run(command=["true"], overrides=["resources.spot=true"]).wait()
    assert "`resources.spot` has no effect" in caplog.text


def test_a_client_leaves_nothing_running(farcast):
    before = set(processes("farcast-runner"))
    with api.Client(farcast.home) as client:
        job = client.run(command=["bash", "-c", "ps -o ppid= -p $(ps -o ppid= -p $PPID)"])
        (agent,) = map(int, job.logs(follow=True))
        assert agent in set(processes("farcast-runner")) - before
        assert client.job("last").id == client.jobs()[0].id == job.id
    eventually(lambda: agent not in processes("farcast-runner"))


def test_an_id_is_found_before_a_name_that_looks_the_same():
    with api.Client() as client:
        sweep = client.sweep({"run": "true"}, ["env.N=1,2"])
        namesake = client.run({"name": sweep.id, "run": "true"})
        assert (client.find(sweep.id).id, client.find("last").id) == (sweep.id, namesake.id)
        assert [one.wait().state for one in (sweep, namesake)] == ["succeeded"] * 2


def test_following_goes_on_after_the_store_could_not_take_the_jobs_end(farcast, signals, monkeypatch, caplog):
    failures, store = ["the disk is full"], Jobs.compare_and_set

    def full_once(jobs, before, after):
        if failures and not after.active:
            raise api.InfrastructureError(failures.pop())
        return store(jobs, before, after)

    monkeypatch.setattr(Jobs, "compare_and_set", full_once)
    farcast.job_file(run=f"echo begun; {signals.wait()}")
    job = api.run()
    for _ in job.logs(follow=True):
        signals.send()
    assert (job.status(refresh=False).state, caplog.messages) == ("succeeded", ["the disk is full"])
