"""Whatever a script leaves under an output path has a defined result. These run as an unprivileged user."""

import contextlib
import functools
import itertools
import os
import subprocess
from pathlib import Path

import pytest

from driver import files_in
from farcast.runner.storage import baseline, outputs
from farcast.runner.storage.root import Root
from farcast.runner.storage.sealing import seal
from lab import containers

OUT = {"out": "./results"}


@pytest.fixture
def run(farcast, ssh_target):
    def run_script(script, *, status=0, **job):
        farcast.job_file(**{"outputs": OUT} | job, run=script)
        return farcast("run", "--on", ssh_target, status=status)

    return run_script


@pytest.fixture
def results(farcast):
    """Each file's text, or `-> TARGET` for a link."""

    def read(folder="results"):
        top = farcast.project / folder
        links = {str(path.relative_to(top)): f"-> {path.readlink()}" for path in top.rglob("*") if path.is_symlink()}
        return files_in(top) | links

    return read


def warnings(done):
    return [line.removeprefix("warning: ") for line in done.stderr.splitlines() if line.startswith("warning: ")]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo w > out/9.pt; ln -s 9.pt out/best", {"9.pt": "w\n", "best": "-> 9.pt"}),
        ("echo w > out/9.pt; ln -s $PWD/out/9.pt out/best", {"9.pt": "w\n", "best": "-> 9.pt"}),
        ("echo w > out/9.pt; ln -s ../out/9.pt out/best", {"9.pt": "w\n", "best": "-> 9.pt"}),
        ("mkdir -p ck/9; echo w > ck/9/m; ln -s m ck/9/n; ln -s ../ck/9 out/best", {"best/m": "w\n", "best/n": "w\n"}),
        ("ln -s ../code out/code", {"code": "submitted"}),
        ("echo w > ~/$FARCAST_JOB_ID; ln -s ~/$FARCAST_JOB_ID out/best", {"best": "w\n"}),
        ("echo w > $FARCAST_OUTPUT_DIR/m; ln -s $FARCAST_OUTPUT_DIR/m out/m", {"m": "w\n"}),
        ("rmdir out; mkdir -p runs/7; echo w > runs/7/m; ln -s runs/7 out", {"m": "w\n"}),
        ("mkdir out/ck; echo w > out/ck/m; chmod 0 out/ck/m; chmod 644 out/ck; chmod 500 out", {"ck/m": "w\n"}),
        ("echo w > out/a; ln out/a out/b; ln code out/c", {"a": "w\n", "b": "w\n", "c": "submitted"}),
    ],
)
def test_what_the_script_meant_arrives_and_the_next_job_can_do_the_same(farcast, run, results, script, expected):
    farcast.write("code", "submitted")
    assert (warnings(run(f"mkdir out; {script}")), results()) == ([], expected)
    run(f"rm -rf ck; mkdir out; {script}")
    assert results() == expected


def test_what_cannot_arrive_is_named_and_holds_nothing_up(farcast, run, results):
    socket = "python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"out/socket\")'"
    links = "ln -s nowhere out/dangling; ln -s .. out/up; ln -s /usr out/huge; ln -s loop out/loop"
    done = run(f"mkdir -p out/empty; echo w > out/m; mkfifo out/pipe; {socket}; {links}")
    kept = {"dangling": "-> nowhere", "up": "-> ..", "huge": "-> /usr", "loop": "-> loop"}
    assert results() == {"m": "w\n", **kept}
    assert (farcast.project / "results/empty").is_dir()
    assert sorted(line.split()[0] for line in warnings(done)) == [
        f"out/{name}" for name in sorted([*kept, "pipe", "socket"])
    ]
    assert "out/pipe is a named pipe, and was left out" in farcast.status()["warnings"]


def test_a_file_that_the_node_cannot_read_fails_the_command_after_the_rest_has_arrived(farcast, new_host, signals):
    host = new_host()
    farcast.job_file(outputs={"~/out": "./results"}, run=f"mkdir ~/out; echo w > ~/out/m; echo ready; {signals.wait()}")
    farcast.await_log(job := farcast.submit("--on", f"ssh://{host.name}"), "ready")
    host.run("umask 077; echo secret > out/roots", user="root")
    signals.send()
    assert "could not read ~/out/roots (Permission denied)" in farcast("wait", job, status=125).stderr
    assert files_in(farcast.project / "results") == {"m": "w\n"}


def test_a_link_to_a_file_that_the_filters_leave_out_arrives_as_that_file(run, results):
    named = {"out": {"to": "./results", "filters": ["+ best.pt", "- *"]}}
    run("mkdir out; echo w > out/9.pt; ln -s 9.pt out/best.pt", outputs=named)
    assert results() == {"best.pt": "w\n"}


def test_an_output_that_is_a_link_to_one_file_keeps_its_own_name(run, results):
    run("echo w > 9.pt; ln -s 9.pt best.pt", outputs={"best.pt": "./results"})
    assert results() == {"best.pt": "w\n"}


def test_a_link_in_the_output_folder_arrives_as_its_content(farcast, run):
    run("mkdir -p out ck; echo w | tee out/m > ck/m; ln -s $PWD/out/m $PWD/ck $FARCAST_OUTPUT_DIR")
    assert farcast.outputs() == {"m": "w\n", "ck/m": "w\n"}


def test_each_of_two_overlapping_outputs_gets_all_that_is_under_it(run, results):
    named = {"out": "./all", "out/ck": {"to": "./weights", "filters": ["+ *.pt", "- *"]}}
    run(
        "test ! -e out; mkdir -p out/ck; echo 1 > out/ck/a.pt; echo 2 > out/ck/c.json; echo 3 > out/log",
        outputs=named,
    )
    assert results("all") == {"ck/a.pt": "1\n", "ck/c.json": "2\n", "log": "3\n"}
    assert results("weights") == {"a.pt": "1\n"}
    run("test ! -e out", outputs=named)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("checkpoint", "matched nothing. The nearest path that was written is `checkpoints`."),
        ("last.pt", "matched nothing. The nearest path that was written is `checkpoints/last.pt`."),
        ("*.pt", "though the job wrote `checkpoints/last.pt`. A path takes no wildcards"),
    ],
)
def test_a_path_that_matched_nothing_is_named_also_after_a_detached_job(farcast, path, words):
    farcast.job_file(outputs={path: "./results"}, run="mkdir checkpoints; echo w > checkpoints/last.pt")
    farcast.await_state(job := farcast.submit(), "succeeded")
    (said,) = warnings(farcast("wait", job))
    assert (said.startswith(f"the output `{path}` "), words in said) == (True, True)


def test_a_path_that_only_one_node_writes_to_gets_no_warning(run, results):
    done = run("[ $FARCAST_NODE_RANK = 0 ] || { mkdir out; echo w > out/m; }", nodes=2)
    assert (warnings(done), results()) == ([], {"m": "w\n"})


def test_sealing_makes_no_second_copy(farcast, run, shared_hosts):
    inode = run("mkdir out; echo w > out/m; stat -c %i out/m").stdout.strip()
    root = farcast.targets["lab"]["root"]
    assert shared_hosts[0].run(f"find {root} -name m -printf '%i'") == inode


def test_jobs_that_write_outside_the_workspace_take_turns(farcast, new_host, signals):
    target = f"ssh://{new_host().name}"
    farcast.job_file(outputs={"~/ck": "./results/{job_id}"}, run=f"mkdir -p ~/ck; echo $V > ~/ck/$V; {signals.wait()}")
    first, second = (farcast.submit("--on", target, f"env.V={value}") for value in "ab")
    farcast.await_reason(second, "its output at")
    signals.send()
    farcast("wait", first, second)
    assert files_in(farcast.project / "results") == {f"{first}/a": "a\n", f"{second}/b": "b\n"}


def test_jobs_on_nodes_that_share_such_a_path_are_warned(farcast, slurm, signals, word):
    farcast.job_file(outputs={f"~/{word}": "./results"}, run=f"echo ready; {signals.meet(2)}")
    farcast.await_log(first := farcast.submit("--on", "hpc"), "ready")
    assert f"job {first} is writing to ~/{word} too" in farcast("run", "--on", "hpc").stderr


def test_what_setup_has_done_to_the_files_holds_for_each_job_and_trial_and_no_other(farcast, ssh_target):
    farcast.write("config", "submitted\n")
    farcast.write("go.sh", "cat config ck/base; echo trained >> ck/base")
    setup = "echo patched >> config; chmod +x go.sh; mkdir -p ck; echo base > ck/base"
    farcast.job_file(setup=setup, outputs={"ck": "./results"}, run="./go.sh > $FARCAST_OUTPUT_DIR/seen; $THEN")
    for then in ("true", "true", "truncate -s0 config", "true"):
        farcast("run", "--on", ssh_target, f"env.THEN={then}")
        assert farcast.outputs()["seen"] == "submitted\npatched\nbase\n"
    farcast("sweep", "--on", ssh_target, "env.THEN=true,rm config,true", "--parallel", "1")
    assert [farcast.outputs()[f"{n}/seen"] for n in range(3)] == ["submitted\npatched\nbase\n"] * 3
    assert farcast("run", "--on", ssh_target, "setup=null", "--", "cat", "config").stdout == "submitted\n"


def test_a_setup_that_has_only_edited_the_files_does_not_run_again(farcast, run):
    farcast.write("go.sh", "echo ran")
    for expected in (True, False):
        done = run("./go.sh", setup="chmod +x go.sh", outputs={})
        assert (done.stdout, "Running setup" in done.stderr) == ("ran\n", expected)


def test_a_folder_that_a_job_has_closed_or_replaced_is_put_back(farcast, run):
    farcast.write("src/a", "submitted")
    for damage in ("chmod -R a-w .", "chmod 0 src", "cp -r src other; rm -r src; ln -s other src"):
        run(damage, outputs={})
        assert run("test ! -L src; touch src/b; cat src/a", outputs={}).stdout == "submitted"


def test_a_link_in_a_container_means_the_containers_paths(farcast, use_engine, results):
    use_engine("podman")
    links = "ln -s /output/9.pt /output/best; ln -s $PWD/ck /output/ck; ln -s /etc/passwd /output/users"
    farcast.job_file(
        image=containers.IMAGE, outputs={"/output": "./results"}, run=f"echo w | tee /output/9.pt > ck; {links}"
    )
    (said,) = warnings(farcast("run", "--on", "box"))
    assert results() == {"9.pt": "w\n", "best": "-> 9.pt", "ck": "w\n", "users": "-> /etc/passwd"}
    assert said.startswith("/output/users is a link to '/etc/passwd'")


def test_a_link_into_a_mounted_folder_of_the_workspace_arrives_as_its_content(farcast, use_engine, results):
    use_engine("podman")
    farcast.write("weights/base", "w")
    image = {"name": containers.IMAGE, "mounts": ["weights:/weights"]}
    farcast.job_file(image=image, outputs=OUT, run="mkdir out; ln -s /weights/base out/best")
    assert (warnings(farcast("run", "--on", "box")), results()) == ([], {"best": "w"})


class Killed(BaseException):
    pass


def test_sealing_that_is_killed_at_any_step_can_be_repeated(tmp_path, monkeypatch):
    script = (
        "mkdir -p out/in ck; echo a > out/a; echo b > out/in/b; echo c > ck/c; ln ck/c out/hard; ln -s ../ck out/far"
    )
    script += "; ln -s $PWD/out/a out/near; ln -s $PWD/out/in $OWN/in"
    expected = {"0/in/b": "b", "1/a": "a", "1/far/c": "c", "1/hard": "c", "1/in/b": "b", "1/near": "a", "2/b": "b"}
    for steps in itertools.count():
        folder, workspace = Root(str(tmp_path / str(steps))).job("job"), tmp_path / str(steps) / "work"
        for made in (outputs.output_dir(folder), workspace):
            os.makedirs(made)
        baseline.note(folder, "start", str(workspace), {"outputs": ["out", "out/in"], "remote_inputs": []})
        subprocess.run(script, shell=True, cwd=workspace, env={"OWN": outputs.output_dir(folder)}, check=True)
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            left = iter(range(steps))
            for name in ("rename", "replace", "link", "unlink", "rmdir"):
                patch.setattr(os, name, functools.partial(_or_killed, left, getattr(os, name)))
            seal(folder)
        was_killed = folder.has("baseline.json")
        seal(folder)
        (workspace / "ck/c").write_text("changed")
        found = {f"{entry[0]}/{entry[1]}": Path(path).read_text().strip() for path, entry in outputs.listing(folder)}
        assert (found, list(workspace.glob("out/**/*"))) == (expected, []), steps
        if not was_killed:
            break
    assert steps > 10


def _or_killed(left, function, *arguments, **options):
    if next(left, None) is None:
        raise Killed
    return function(*arguments, **options)
