"""`cp`, `diff`, `top`, tables of trials, and what a failed job says."""

import csv
import json
import os
import re
import subprocess
import sys

import pytest

from driver import eventually, files_in
from farcast.data.copies import Copy
from farcast.data.merging import OutputFile
from farcast.model.errors import InfrastructureError
from farcast.model.failures import failure_in
from lab import gpus


def test_cp_takes_what_a_job_left_and_says_when_its_workspace_has_moved_on(farcast, tmp_path):
    script = "mkdir -p ck logs/empty; echo $V > ck/m; echo $V > logs/a; ln -sf a logs/l; [ -p logs/p ] || mkfifo logs/p"
    farcast.job_file(outputs={"ck": "./results"}, run=f"{script}; echo $V > $FARCAST_OUTPUT_DIR/own")
    farcast("run", "name=first", "env.V=1")
    assert "p was left out" in farcast("cp", "first:logs", tmp_path).stderr
    assert (files_in(tmp_path / "logs"), os.readlink(tmp_path / "logs/l")) == ({"a": "1\n", "l": "1\n"}, "a")
    assert (tmp_path / "logs/empty").is_dir()
    farcast("run", "name=second", "env.V=2")
    assert f"job {farcast.status()['id']} has used the workspace since" in farcast("cp", "first:logs/a", "a").stderr
    for path, name in (("ck/m", "m"), ("own", "own"), ("$FARCAST_OUTPUT_DIR/own", "own")):
        assert "warning" not in farcast("cp", f"first:{path}", f"{tmp_path}/new/").stderr
        assert (tmp_path / "new" / name).read_text() == "1\n"
    farcast("cp", "second:.", tmp_path / "all")
    assert {"ck/m": "2\n", "logs/a": "2\n"}.items() <= files_in(tmp_path / "all").items()
    assert "has no `nothing`" in farcast("cp", "first:nothing", ".", status=2).stderr
    assert "Write JOB:PATH" in farcast("cp", "first", ".", status=2).stderr
    assert "has no node 1" in farcast("cp", "first:ck", ".", "--node", 1, status=2).stderr
    assert "cannot write" in farcast("cp", "first:ck", "farcast.yaml", status=125).stderr


def test_a_copy_stays_in_its_destination_whatever_the_node_lists(tmp_path):
    with pytest.raises(InfrastructureError, match="outside the copy"):
        Copy(str(tmp_path), "top", [OutputFile(0, 0, "../above", 0o644, 1, 0, None)])
    Copy(str(tmp_path), "top", [OutputFile(0, 0, "way", 0o777, 0, 0, "..")]).finish()
    through = OutputFile(0, 0, "way/above", 0o644, 1, 0, None)
    with pytest.raises(InfrastructureError, match="is a link"):
        Copy(str(tmp_path), "top", [through]).write(through, [b"x"])
    assert os.listdir(tmp_path) == ["top"]


def test_diff_shows_settings_packages_and_uncommitted_edits_and_no_secret(farcast, index, word):
    def git(*words):
        identity = ("-c", "user.name=t", "-c", "user.email=t@example.com")
        return subprocess.check_output(["git", *identity, *words], cwd=farcast.project, env=farcast.env, text=True)

    farcast("secrets", "set", "KEY", input=f"stored-{word}")
    farcast.job_file(secrets=["KEY"], env=index.variables | {"LR": "1"}, dependencies=["base"], run="true\ntrue")
    farcast.write("train.py", "same\nrate = 1\n")
    farcast.write("gone.bin", b"\0\1")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    farcast("run", "name=a")
    assert "have the same settings" in farcast("diff", "a", "a").stderr
    farcast.write("train.py", f"same\nrate = 2\nlogin('stored-{word}')\napi_key = 'typed-{word}'\n")
    farcast.write(".env", f"OTHER={word}")
    (farcast.project / "gone.bin").unlink()
    farcast("run", "name=b", "env.LR=2", f"env.HF_TOKEN=given-{word}", "dependencies=[tiny]", "run=true\nls")
    shown, found = farcast("diff", "a", "b").stdout, json.loads(farcast("diff", "a", "b", "--json").stdout)
    assert word not in shown + json.dumps(found)
    commit = git("rev-parse", "HEAD").strip()
    assert {one["name"]: (one["before"], one["after"]) for one in found["settings"]} == {
        "name": ("a", "b"),
        "dependencies": ('["base"]', '["tiny"]'),
        "env.LR": ("1", "2"),
        "env.HF_TOKEN": (None, "***"),
        "run": ("true\ntrue", "true\nls"),
        "commit": (commit, f"{commit} with changes"),
    }
    assert found["packages"] == [{"name": "tiny", "before": None, "after": "1.0"}]
    assert " same\n-rate = 1\n+rate = 2\n+login('***')\n+api_key = ***\n" in shown
    assert ("Added: .env (it may hold secrets)" in shown, "Removed: gone.bin (not text)" in shown) == (True, True)
    assert " true\n-true\n+ls\n" in shown


def test_top_shows_gpus_their_holders_and_who_waits_behind_whom(farcast, signals):
    farcast.install("nvidia-smi", gpus.nvidia_smi(*[gpus.A100] * 3))
    first = farcast.submit("name=first", "resources.gpus=2", "--", "bash", "-c", signals.wait())
    second = farcast.submit("name=second", "resources.gpus=2", "--", "true")
    third = farcast.submit("name=third", "resources.gpus=3", "--", "true")
    farcast.await_reason(third, f"behind jobs {first}, {second}, waiting for 3 GPUs on local")
    table = farcast("top", "--on", "local").stdout
    assert re.search(r"local +1 of 3 NVIDIA A100.* 90% 89% 88%\n", table)
    assert re.search(
        rf"{first} +first +running +local +2\n{second} +second +queued +local +2 +behind job {first},", table
    )
    eventually(lambda: re.search(rf"{first} +0 +local .* 0 +90% +512 MB\n +1 +89% +512 MB", farcast("top").stdout))
    terminal = farcast.terminal("top", "first")
    terminal.expect(r"running[^$]*90%")
    signals.send()
    terminal.expect("succeeded")
    assert terminal.wait() == 0


def test_a_table_of_sweeps_keeps_text_as_text(farcast):
    farcast.write("metrics.json", json.dumps({"state": 'a,"b"\nc', "=sum": -1.5, "note": "@cmd", "ok": True}))
    farcast.job_file(run="cp metrics.json $FARCAST_METRICS")
    farcast("sweep", "name=a", "env.X='=1+1',-2")
    farcast("sweep", "name=b", "env.Y=007,x")
    rows = list(csv.DictReader(farcast("trials", "a", "b", "--csv").stdout.splitlines(keepends=True)))
    assert [(row["env.X"], row["env.Y"]) for row in rows] == [("'=1+1", ""), ("-2", ""), ("", "007"), ("", "x")]
    assert [rows[3][key] for key in ("state", "metrics.state", "'=sum", "note", "ok")] == [
        *("succeeded", 'a,"b"\nc', "-1.5", "'@cmd", "true")
    ]
    assert "has no trial 9" in farcast("cancel", "a", "--trial", 9, status=2).stderr


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "`resources.gpus.vram`"),
        ("ModuleNotFoundError: No module named 'sklearn.metrics'", "Add `scikit-learn` to the job's `dependencies`"),
        ("ModuleNotFoundError: No module named 'farcast.runner.job.setup'", "runner was deleted from the node"),
        ("ModuleNotFoundError: No module named 'farcast'", "by the path of its wheel or by its git URL"),
        ("ModuleNotFoundError: No module named 'farcast_tools'", "Add `farcast_tools` to"),
        ("OSError: [Errno 28] No space left on device", "`farcast gc`"),
        ("EOFError: EOF when reading a line", "`farcast rerun j -i`"),
        ("run.sh: line 1: python: command not found", "Write `python3`"),
        ("run.sh: line 1: ipython: command not found", None),
        ("ValueError: no", None),
    ],
)
def test_the_remedy_is_for_the_last_error(error, remedy):
    handled = "Traceback (most recent call last):\n  File 'a'\nModuleNotFoundError: No module named 'optional'\n"
    found = failure_in(f"{handled}Traceback (most recent call last):\n  File 'b'\n{error}\n", 0, "j")
    assert (found.lines[-1], found.is_buried) == (error, False)
    assert remedy in found.remedy if remedy else found.remedy is None


def test_a_job_that_stops_at_a_prompt_or_lacks_a_module_is_told_what_to_do(farcast):
    said = farcast.start("run", "--", "python3", "-c", "breakpoint(); x = 1").communicate()[1]
    assert (f"`farcast rerun {farcast.status()['id']} -i`" in said, "Its error" in said) == (True, False)
    said = farcast("wait", farcast.submit("--", "python3", "-Sc", "import cv2"), status=1).stderr
    assert "Its error:\n    File" in said
    assert said.endswith(
        "Add `opencv-python` to the job's `dependencies`. If it is your own code, see that git does not ignore it.\n"
    )


def test_the_error_under_torchrun_is_that_of_the_rank_that_failed_first(farcast):
    """The second node's launcher is held up, so the first node, whose rank only loses its peer, ends before it."""
    farcast.write(
        "train.py",
        "import torch.distributed as d\nd.init_process_group('gloo')\n"
        "if d.get_rank() == 1:\n    raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')\nd.barrier()\n",
    )
    farcast.env["PATH"] = f"{os.path.dirname(sys.executable)}:{farcast.env['PATH']}"
    farcast.job_file(nodes=2, run="torchrun train.py || { sleep $((FARCAST_NODE_RANK * 100)); exit 1; }")
    end = farcast.start("run").communicate()[1].partition("Node 1 failed first:\n")[2].splitlines()
    assert end[-3].endswith("RuntimeError: CUDA out of memory. Tried to allocate 2 GiB")
    assert ("smaller batch" in end[-2], len(end) <= 10, "elastic" in "".join(end)) == (True, True, False)
