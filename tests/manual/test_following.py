"""The manual's blocks of commands and of Python, run as they stand."""

import functools
import inspect
import io
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

import httpx
import pages
import pexpect
import pytest
import yaml

from driver import files_in, require, require_lab
from lab import gpus

ORDINALS = ("block", "second_block")
WRITES_A_CHECKPOINT = "import os\nos.mkdir('checkpoints')\nopen('checkpoints/last', 'w').write('trained')"
FOLLOWERS = []
"""Each test that claims a block, with the page and the block."""
RAN = set()
"""The blocks that the current test has run."""


def follows(page, language="console"):
    """Gives a test the page's blocks of that language that its arguments name: `block`, `second_block` or both."""

    def give(test):
        names = [name for name in ORDINALS if name in inspect.signature(test).parameters]
        found = [pages.blocks(page, language)[ORDINALS.index(name)] for name in names]
        return pytest.mark.parametrize(names, [found], ids=[page])(claiming(test, page, found))

    return give


def follows_all(page):
    """Gives a test `shown`, the page's blocks by language. It has to run all those of `console` and `python`."""
    shown = {language: pages.blocks(page, language) for language in ("console", "python", "yaml")}

    def give(test):
        checked = claiming(test, page, shown["console"] + shown["python"])
        return pytest.mark.parametrize("shown", [shown], ids=[page])(checked)

    return give


def claiming(test, page, blocks):
    @functools.wraps(test)
    def checked(**arguments):
        RAN.clear()
        test(**arguments)
        assert set(blocks) <= RAN, "the test has not run a block that it claims"

    FOLLOWERS.extend((checked, page, block) for block in blocks)
    return checked


def followed(followers):
    """The blocks whose tests are part of every run. In CI, a test that lacks a service fails and cannot skip."""
    hiding = {"thorough", "skip", "skipif", "xfail"}
    return {(page, block) for test, page, block in followers if not hiding & {mark.name for mark in test.pytestmark}}


def commands_of(block):
    return [command for command in pages.typed(block) if not pages.is_upkeep(command)]


def follow(farcast, block, statuses=()):
    """Runs the commands in one shell, and returns what they printed."""
    RAN.add(block)
    commands = commands_of(block)
    script = "".join(f'{command}\nprintf "\\nstatus $?\\n"\n' for command in commands)
    env = farcast.env | {"PATH": f"{os.path.dirname(sys.executable)}:{farcast.env['PATH']}"}
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    said = subprocess.run(["bash", "-c", script], cwd=farcast.project, env=env, **options).stdout
    assert re.findall(r"(?m)^status (\d+)$", said) == list(map(str, statuses or [0] * len(commands))), said
    return said


def replay(farcast, block, ids=()):
    """Runs a block and checks the output that it shows, where `ids` stand for any. `(Pdb)` lines get a terminal."""
    RAN.add(block)
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
        if answers := re.findall(r"(?m)^\(Pdb\) (.*)", shown):
            terminal = farcast.terminal(*shlex.split(command)[1:])
            terminal.logfile_read = screen = io.StringIO()
            for answer in answers:
                terminal.expect_exact("(Pdb) ")
                terminal.sendline(answer)
            terminal.expect(pexpect.EOF)
            terminal.close()
            said = screen.getvalue()
        else:
            status = int("failed after" in shown)
            said = follow(farcast, f"$ {command}", [status]).removesuffix(f"\nstatus {status}\n")
        pattern = "".join(r"(?:.*\n)*" if line == "...\n" else re.escape(line) for line in comparable(shown))
        for job in ids:
            pattern = pattern.replace(job, r"\w{8}")
        assert re.fullmatch(pattern, "".join(comparable(said))), said


def comparable(text):
    """The lines as a screen shows them, without the times and the machines' names, which differ from run to run."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
    text = re.sub(r"\b\d+(\.\d)?s\b", "TIME", re.sub(r"\d+s ago", "just now", text))
    text = re.sub(r"on node\d+", "on gpu1", text.replace(f"on {socket.gethostname()}", "on laptop"))
    lines = (" ".join(line.rstrip("\r").rpartition("\r")[2].split()) for line in text.split("\n"))
    return [f"{line}\n" for line in lines if line]


def save(farcast, name, block):
    """Saves a block of Python that the page's commands then run."""
    RAN.add(block)
    farcast.write(name, block)


def start(farcast, block):
    """Starts the block's one command in the background."""
    RAN.add(block)
    (command,) = commands_of(block)
    return farcast.start(*shlex.split(command, comments=True)[1:])


def run_python(farcast, block):
    RAN.add(block)
    return subprocess.check_output([sys.executable, "-c", block], cwd=farcast.project, env=farcast.env, text=True)


def name_hosts(farcast, hosts):
    """The manual's `gpu1` and `gpu2` are these hosts of the lab."""
    renames = "".join(f'set -- "${{@/#gpu{number}/{host.name}}}"\n' for number, host in enumerate(hosts, 1))
    farcast.install("ssh", f'#!/bin/bash\n{renames}exec /usr/bin/ssh "$@"\n')


def write_tests(farcast):
    tests = [{"name": "train_a", "run": "true"}, {"name": "serve", "run": "true"}]
    farcast.write("tests.yaml", yaml.safe_dump(tests))


@pytest.mark.parametrize("page", pages.PAGES)
def test_every_block_is_followed(page):
    """`test_text.py` checks the other languages. `text` is for the reference's usage lines."""
    assert pages.languages(page) <= {"console", "python", "yaml", "ini", "json", "text"}
    assert all(map(pages.typed, pages.blocks(page, "console")))
    runnable = [*filter(commands_of, pages.blocks(page, "console")), *pages.blocks(page, "python")]
    assert [block for block in runnable if (page, block) not in followed(FOLLOWERS)] == []


def test_a_block_whose_test_is_left_out_of_the_run_is_not_followed():
    @pytest.mark.timeout(9)
    def usual(): ...

    @pytest.mark.thorough
    def slow(): ...

    assert followed([(usual, "page", "first"), (slow, "page", "second")]) == {("page", "first")}


@follows("README.md")
def test_readmes_first_command(farcast, block):
    farcast.copy_example("hello", "examples/hello")
    follow(farcast, block)
    assert round(json.loads((farcast.project / "examples/hello/results/model.json").read_text())["slope"]) == 3


@follows("README.md")
def test_readme(farcast, new_host, index, second_block):
    name_hosts(farcast, hosts := [new_host(), new_host()])
    for host in hosts:
        host.install("nvidia-smi", gpus.nvidia_smi(*[gpus.H100] * 8))
    # The real one would load PyTorch 16 times.
    index.add("torchrun", "1.0", script="import runpy, sys; runpy.run_path(sys.argv[1])")
    farcast.write("farcast.yaml", pages.blocks("README.md", "yaml")[0])
    farcast.write("requirements.txt", f"--index-url {index.simple}\ntorchrun\n")
    farcast.write(
        "train.py",
        "from os import environ, mkdir\nmkdir('checkpoints')\n"
        "print(environ['PET_NPROC_PER_NODE'], file=open('checkpoints/' + environ['PET_NODE_RANK'], 'w'))",
    )
    follow(farcast, second_block)
    assert files_in(farcast.project / "results") == {"0": "8\n", "1": "8\n"}


@follows_all("docs/tutorial.md")
def test_tutorial(farcast, new_host, shown):
    name_hosts(farcast, [new_host()])
    save(farcast, "train.py", shown["python"][0])
    farcast.write("farcast.yaml", shown["yaml"][0])
    for block in shown["console"]:
        replay(farcast, block, re.findall(r"(?m)^Job (\w+)", "".join(shown["console"])))
    assert [job["state"] for job in farcast.jobs()] == ["succeeded", "succeeded", "failed", "succeeded", "succeeded"]


@follows("docs/troubleshooting.md")
def test_troubleshooting(farcast, ssh_target, block):
    farcast("run", "--on", "lab", "--", "python", "train.py", status=127)
    said = follow(farcast, block)
    assert ("run exited with status 127" in said, "python: command not found" in said) == (True, True)


@follows_all("docs/recipes/spot.md")
def test_recipe_for_spot(farcast, bucket, with_rclone, new_cloud, shown):
    cloud = new_cloud("gcp").set_up()
    cloud.programs = {"rclone": f'#!/bin/sh\nexec {with_rclone}/rclone "$@"\n'}
    cloud.programs["nvidia-smi"] = gpus.nvidia_smi(gpus.A100)
    farcast.env |= bucket.variables() | {"FARCAST_CLOUDS": "gcp"}
    farcast.write("farcast.yaml", shown["yaml"][0].replace("s3://my-bucket", bucket.url))
    farcast.write("requirements.txt")
    farcast.write("train.py", WRITES_A_CHECKPOINT)  # `test_renting.py` preempts such a job.
    follow(farcast, shown["console"][0])
    assert (list(bucket.files()), cloud.existing()) == ([f"tune/{farcast.status()['id']}/last"], [])


@follows_all("docs/recipes/slurm.md")
def test_recipe_for_slurm(farcast, slurm, shown):
    farcast.write("farcast.yaml", shown["yaml"][1])
    farcast.write("requirements.txt")
    farcast.write("train.py", WRITES_A_CHECKPOINT)
    assert "#SBATCH --gres=gpu:1" in follow(farcast, shown["console"][0])
    assert files_in(farcast.project / "results") == {"last": "trained"}


@follows_all("docs/recipes/sweep.md")
def test_recipe_for_a_sweep(farcast, shown):
    save(farcast, "train.py", shown["python"][0])
    farcast.write("farcast.yaml", shown["yaml"][0])
    said = follow(farcast, shown["console"][0])
    assert ("Best: trial 1" in said, said.count("trained at 0.1\n")) == (True, 2)
    assert len((farcast.project / "grid.csv").read_text().splitlines()) == 4


@follows_all("docs/recipes/overnight.md")
def test_recipe_for_a_pipeline(farcast, ssh_target, shown):
    farcast.copy_example("pipeline")
    farcast.write("farcast.yaml", shown["yaml"][0])
    follow(farcast, shown["console"][0])
    assert json.loads((farcast.project / "results/report.json").read_text())["epochs"] == 40


@follows_all("docs/recipes/debugging.md")
def test_recipe_for_debugging(farcast, ssh_target, index, signals, shown):
    index.add("tensorboard", "1.0", script="import time; time.sleep(600)")  # `test_access.py` runs the real one.
    farcast.write("requirements.txt", f"--index-url {index.simple}\ntensorboard\n")
    farcast.write("farcast.yaml", shown["yaml"][0])
    farcast.write("train.py", f"import os\nos.system('mkdir runs; printf 1 > runs/events; {signals.wait()}')")
    running = start(farcast, shown["console"][0])
    assert any(line.startswith("Port 6006: http://") for line in running.stderr)
    signals.send()
    assert running.wait() == 0
    assert files_in(farcast.project / "runs") == {f"{farcast.status()['id']}/events": "1"}
    farcast.job_file(dependencies="requirements.txt", run="python train.py")
    farcast.write("train.py", "loss = 0.25\nbreakpoint()\nprint('done')")
    replay(farcast, shown["console"][1])


@follows_all("docs/recipes/switching.md")
def test_recipe_for_switching(farcast, ssh_target, shown):
    farcast.write("sky.yaml", "envs: {LR: 1}\nrun: echo sky $LR $SKYPILOT_NUM_NODES\n")
    farcast.write(".dstack.yml", "type: task\ncommands: [echo dstack $DSTACK_NODES_NUM]\n")
    farcast.write("job.sbatch", '#!/bin/bash\n#SBATCH --nodes=1\necho sbatch $SLURM_NNODES "$@"\n')
    said = follow(farcast, shown["console"][0])
    assert re.findall(r"(?m)^(?:sky|dstack|sbatch) \d.*", said) == ["sky 0.1 1", "dstack 1", "sbatch 1 --epochs 3"]
    assert json.loads(farcast("check", "--json").stdout)[0]["format"] == "farcast"
    assert run_python(farcast, shown["python"][0]) == "1024\n"


@follows("docs/running.md")
def test_running(farcast, ssh_target, shared_hosts, block):
    name_hosts(farcast, shared_hosts)
    farcast.write("train.py", "import os, sys; print('trained', os.environ.get('LR'), sys.argv[1:])")
    said = follow(farcast, block)
    assert ("trained 1e-4 []" in said, "trained None ['--fast']" in said) == (True, True)


@follows("docs/daily.md")
def test_daily(farcast, ssh_target, block):
    count = 'seq $(($(cat "$FARCAST_OUTPUT_DIR/steps" 2>/dev/null | wc -l) + 1)) $STEPS'
    farcast.job_file(run=f'{count} > log.txt; cat log.txt | tee -a "$FARCAST_OUTPUT_DIR/steps" | xargs echo steps')
    said = follow(farcast, block)
    assert re.findall(r"(?m)^steps .*", said) == ["steps 1 2", "steps 3 4 5"]
    assert ((farcast.project / "log.txt").read_text(), farcast.outputs()) == ("1\n2\n", {"steps": "1\n2\n3\n4\n5\n"})
    assert re.search(r"env\.STEPS\W+2\W+5", said)


@follows("docs/access.md")
def test_access(farcast, ssh_target, block):
    farcast.write("train.py", "print('trained')")
    said = follow(farcast, block)
    assert ("\ntrained\n" in f"\n{said}", "\n6 * 7\n" in said) == (True, True)


@follows("docs/formats.md")
def test_formats(farcast, ssh_target, block):
    farcast.write("gcp_job.yaml", "working_dir: .\nresources: {cloud: gcp}\nenvs: {LR: 1}\nrun: echo lr $LR\n")
    assert sorted(re.findall(r"(?m)^\[\d\] lr .*", follow(farcast, block))) == ["[0] lr 0.1", "[1] lr 0.1"]


@follows("docs/sweeps.md")
def test_sweeps(farcast, block):
    farcast.copy_example("sweep", "examples/sweep")
    assert follow(farcast, block).count("Best: trial") == 2


@follows("docs/hydra.md")
def test_hydra(farcast, slurm, block):
    farcast.copy_example("hydra", "examples/hydra")
    follow(farcast, block)
    assert [job["reason"] for job in farcast.jobs()] == ["2 of 2 succeeded", "4 of 4 succeeded"]


def follow_suites(farcast, block, tests):
    """With the first so many `tests` of the example. Returns each one's results."""
    farcast.add_target("lab", **farcast.targets.pop("four"))
    farcast.copy_example("xgboost-suite", "examples/xgboost-suite")
    example = farcast.project / "examples/xgboost-suite/xgboost_tests.yaml"
    example.write_text(yaml.safe_dump(yaml.safe_load(example.read_text())[:tests]))
    write_tests(farcast)
    follow(farcast, block)
    assert 'name="train_a"' in (farcast.project / "junit.xml").read_text()
    (report,) = farcast.project.glob("examples/xgboost-suite/farcast-outputs/*/report.json")
    return {test["name"]: test["results"] for test in json.loads(report.read_text())["tests"]}


@follows("docs/suites.md")
def test_suites(farcast, ray_hosts, block):
    results = follow_suites(farcast, block, tests=1)
    assert (list(results), results["train_small"]["accuracy"] > 0.9) == (["train_small"], True)


@pytest.mark.thorough
@pytest.mark.timeout(900)
@follows("docs/suites.md")
def test_suites_with_the_whole_example(farcast, ray_hosts, block):
    results = follow_suites(farcast, block, tests=4)
    assert [one["accuracy"] > 0.9 for one in results.values()] == [True] * 4
    assert (results["tune_small"]["max_depth"], results["ft_small_non_elastic"]["workers"]) == (6, [4, 4, 4, 4])


@follows("docs/suites.md", "python")
def test_suites_from_python(farcast, ssh_target, block):
    write_tests(farcast)
    assert run_python(farcast, block).startswith("0 [('train_a', 'passed')] <")


@follows("docs/python.md", "python")
def test_python(farcast, block):
    assert run_python(farcast, block) == "done\n"
    assert (farcast.project / "copy/lr").read_text() == "1e-4\n"


@follows("docs/python.md", "python")
def test_a_pipeline_from_python(farcast, second_block):
    assert run_python(farcast, second_block) == "succeeded ['count', 'show']\n"


@follows("docs/batch.md")
def test_batch(farcast, slurm, block):
    farcast.job_file(run="echo in $SLURM_JOB_ID")
    assert len(set(re.findall(r"(?m)^in \d+", follow(farcast, block)))) == 2


@follows("docs/batch.md")
def test_sites(farcast, pbs, second_block):
    farcast.add_target("polaris", **farcast.targets["hpc"] | {"site": "polaris"})
    farcast.write("polaris_job.yaml", "resources: {cloud: polaris}\nworking_dir: .\nrun: hostname\n")
    follow(farcast, second_block)
    assert pbs.jobs[-1].options["-A"] == "MyProject"


@follows("docs/kubernetes.md")
def test_kubernetes(farcast, kube, block):
    # The lab's node has no GPU, so the target takes the request for them out again.
    kube.target(pod_patch={"spec": {"affinity": None, "containers": [{"resources": None}]}})
    farcast.job_file(run="echo gpus $FARCAST_GPUS_PER_NODE")
    said = follow(farcast, block)
    assert [text in said for text in ("[0] gpus 8", "[1] gpus 8", "\nkind: Job\n")] == [True] * 3, said


@follows("docs/clouds.md")
def test_clouds_rent_nothing_unasked(farcast, new_cloud, block):
    cloud = new_cloud("lambda")
    farcast.job_file(run="true")
    assert "add `-y`" in follow(farcast, block, [0, 0, 2, 2, 0])
    assert not cloud.machines


@follows("docs/console.md")
def test_console(farcast, block, second_block):
    require_lab()  # Elsewhere its usual port may be the user's own console's.
    require(shutil.which("curl"), "needs curl")
    farcast.env["BROWSER"] = "true"
    job = farcast.submit("--", "sleep", "1000")
    farcast.await_state(job, "running")
    link = start(farcast, block).stdout.readline().strip()
    assert job in follow(farcast, second_block)

    (scrape,) = yaml.safe_load(pages.blocks("docs/console.md", "yaml")[0])["scrape_configs"]
    (address,) = scrape["static_configs"][0]["targets"]
    metrics = httpx.get(f"http://{address}/metrics", headers={"Authorization": f"Bearer {link.partition('token=')[2]}"})
    assert 'farcast_jobs{state="running"} 1' in metrics.text


@follows("docs/pipelines.md")
def test_pipelines(farcast, block):
    farcast.copy_example("pipeline", "examples/pipeline")
    said = follow(farcast, block)
    assert said.count("wrote two shards") == 1
    assert json.loads((farcast.project / "examples/pipeline/results/report.json").read_text())["epochs"] == 60


@follows("docs/controller.md")
def test_controller(farcast, block):
    farcast.copy_example("pipeline", "examples/pipeline")
    assert "The controller of" in follow(farcast, block)
    assert json.loads((farcast.project / "examples/pipeline/results/report.json").read_text())["epochs"] == 40


@follows("docs/executor.md", "python")
def test_executor(farcast, block):
    assert run_python(farcast, block) == "[0, 3, 6, 9]\nZeroDivisionError\n"
