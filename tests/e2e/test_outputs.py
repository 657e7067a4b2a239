"""Outputs on the client: nothing of the user's is lost, and nothing leaves its folder."""

import json
import os

from driver import files_in
from farcast.data.destination import Destination
from farcast.data.merging import OutputFile
from farcast.runner.storage.root import Root

WRITES = 'mkdir -p out/sub; echo $V > out/sub/model; echo $V > "$FARCAST_OUTPUT_DIR/log"'


def test_a_file_of_the_users_is_moved_aside_not_overwritten(farcast):
    farcast.write("results/sub/model", "precious")
    farcast.job_file(outputs={"out": "./results"}, run=WRITES)
    assert "stood in the way" in farcast("run", "env.V=1").stderr
    assert files_in(farcast.project / "results") == {"sub/model": "1\n"}
    assert farcast.outputs()["replaced/results/sub/model"] == "precious"


def test_a_file_that_appears_during_a_fetch_is_moved_aside_too(tmp_path):
    destination = Destination(str(tmp_path / "results"), "job", lambda: str(tmp_path / "replaced"), lambda _: False)
    destination.begin()
    (tmp_path / "results/model").write_text("precious")
    (tmp_path / "fetched").write_text("new")
    destination.install(str(tmp_path / "fetched"), OutputFile(0, 1, "model", 0o644, 3, 0, None), "model")
    destination.finish()
    assert files_in(tmp_path) == {"results/model": "new", "replaced/results/model": "precious"}


def test_outputs_whose_job_gc_has_deleted_are_not_overwritten(farcast):
    farcast.job_file(outputs={"out": "./results"}, run=WRITES)
    farcast("run", "env.V=1")
    farcast("gc", "--older-than", "0", "-y")
    farcast("run", "env.V=2")
    assert farcast.outputs()["replaced/results/sub/model"] == "1\n"


def test_gc_does_not_wait_for_a_command_that_holds_a_nodes_snapshots(farcast):
    farcast("run", "--", "true")
    with Root(str(farcast.home / "node")).objects.lock(shared=True):
        assert "Would delete 1 job" in farcast("gc", "--older-than", "0", "--dry-run").stderr


def test_outputs_that_a_later_job_replaced_can_be_pulled_again(farcast, tmp_path):
    farcast.job_file(outputs={"out": "./results"}, run=WRITES)
    farcast("run", "env.V=1")
    first = farcast.status()["id"]
    assert f"farcast pull {first} DIR" in farcast("run", "env.V=2").stderr
    assert files_in(farcast.project / "results") == {"sub/model": "2\n"}
    assert first in json.loads(farcast("gc", "--older-than", "0", "-y", "--json").stdout)["kept"]
    farcast("pull", first, tmp_path / "again")
    assert files_in(tmp_path / "again") == {"log": "1\n", "out/sub/model": "1\n"}


def test_a_jobs_outputs_are_its_own_even_if_the_next_job_ran_first(farcast, tmp_path):
    farcast.job_file(outputs={"out": "./results"}, run="test ! -e out; mkdir out; echo $V > out/v$V")
    first = farcast.submit("env.V=1")
    farcast.await_state(first, "succeeded")
    farcast("run", "env.V=2")
    farcast("pull", first, tmp_path / "first")
    assert files_in(tmp_path / "first") == {"out/v1": "1\n"}
    assert files_in(farcast.project / "results") == {"v2": "2\n"}


def test_filters_and_single_files(farcast):
    outputs = {"out": {"to": "./results", "filters": ["- *.tmp"]}, "score.json": "./scores"}
    farcast.job_file(outputs=outputs, run="mkdir out; touch out/a.pt out/b.tmp score.json")
    farcast("run")
    assert set(files_in(farcast.project / "results")) == {"a.pt"}
    assert set(files_in(farcast.project / "scores")) == {"score.json"}


def test_a_link_from_one_job_does_not_lead_the_next_jobs_files_away(farcast, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    farcast.job_file(outputs={"out": "./results"}, run=f"mkdir out; ln -s {tmp_path}/elsewhere out/sub")
    farcast("run")
    farcast("run", "env.V=1", f"run={WRITES}")
    assert files_in(tmp_path / "elsewhere") == {}
    assert files_in(farcast.project / "results") == {"sub/model": "1\n"}


def test_a_path_from_a_node_cannot_leave_the_output_folder(farcast, tmp_path):
    listing = json.dumps([[0, "../../../escaped", "/etc/hostname"]])
    farcast.job_file(run=f"echo '{listing}' > $FARCAST_OUTPUT_DIR/../../in-place.json")
    assert "outside its folder" in farcast("run", status=125).stderr
    assert list(tmp_path.rglob("escaped")) == []


def test_outputs_that_cannot_be_written_stay_on_the_node(farcast, tmp_path):
    farcast.job_file(outputs={"out": "./blocked/results"}, run=WRITES)
    job = farcast.submit("env.V=1")
    farcast.write("blocked")
    assert f"farcast pull {job}" in farcast("wait", job, status=125).stderr
    farcast("gc", "--older-than", "0", "-y")
    farcast("pull", job, tmp_path / "rescued")
    assert files_in(tmp_path / "rescued") == {"log": "1\n", "out/sub/model": "1\n"}


def test_gc_deletes_only_what_is_safe_to(farcast, signals):
    farcast.write("code", "first")
    farcast("run", "--", "true")
    finished = farcast.status()["id"]
    farcast.write("code", "second")
    unfetched = farcast.submit("--", "bash", "-c", "cp code $FARCAST_OUTPUT_DIR")
    running = farcast.submit("--", "bash", "-c", f"{signals.wait()}; cat code")
    farcast.await_state(unfetched, "succeeded")
    assert "Nothing to delete" in farcast("gc", "-y").stderr
    assert "-y" in farcast("gc", "--older-than", "0", status=2).stderr
    assert json.loads(farcast("gc", "--older-than", "0", "-y", "--json").stdout)["jobs"] == [finished]
    assert [status["id"] for status in farcast.jobs()] == [running, unfetched]
    assert not any("first" in text for name, text in files_in(farcast.home).items() if name.endswith(".pack"))
    assert (
        f"only copy of the outputs of {unfetched}" in farcast("gc", "--older-than", "0", "--force", "--dry-run").stderr
    )
    signals.send()
    farcast("wait", running, unfetched)
    assert farcast.outputs(unfetched) == {"code": "second"}
    farcast("gc", "--older-than", "0", "-y")
    assert farcast.jobs() == []
    assert farcast("run", "--", "cat", "code").stdout == "second"


def test_down_fetches_first_and_spares_active_jobs(farcast, signals):
    done = farcast.submit("-c", "dev", "--", "bash", "-c", "echo 1 > $FARCAST_OUTPUT_DIR/result")
    running = farcast.submit("-c", "dev", "--", "bash", "-c", signals.wait())
    farcast.await_state(done, "succeeded")
    assert running in farcast("down", "dev", "-y", status=2).stderr
    farcast("down", "dev", "-y", "--force")
    assert farcast.outputs(done) == {"result": "1\n"}
    assert farcast.status(running)["state"] == "cancelled"


def test_a_failed_teardown_keeps_the_cluster(farcast):
    farcast.job_file(run="true", teardown="echo trying; exit 3")
    farcast("run", "-c", "dev")
    farcast("gc", "--older-than", "0", "-y")
    done = farcast("down", "dev", "-y", status=125)
    assert (done.stdout, "--force" in done.stderr) == ("trying\n", True)
    farcast("down", "dev", "-y", "--force")
    assert json.loads(farcast("clusters", "--json").stdout) == []


def test_a_queued_job_finds_its_files_after_gc_has_moved_them(farcast, signals):
    farcast.write("old", os.urandom(2**19))
    farcast.write("kept", "kept\n")
    farcast("run", "--", "true")
    (farcast.project / "old").unlink()
    farcast.job_file(inputs={f"{signals.folder}/taken": "kept"}, run=signals.wait())
    farcast.await_state(farcast.submit(), "running")
    farcast.write("new", os.urandom(2**19))
    farcast.write("copy", "kept\n")
    farcast.job_file(inputs={f"{signals.folder}/taken": "new"}, run="cat kept copy")
    queued = farcast.submit()
    farcast("gc", "--older-than", "0", "-y")
    signals.send()
    farcast("wait", queued)
    assert farcast("logs", queued).stdout == "kept\nkept\n"
