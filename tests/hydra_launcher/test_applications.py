"""Hydra applications, started as their users start them."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from driver import eventually, files_in, processes, require, require_lab
from lab import LAB, TOOLS, hosts

APPLICATION = """
import dataclasses, json, os, pathlib, socket, sys
import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
import shapes

@dataclasses.dataclass
class Config:
    x: int = 0
    twice: str = "${twice:${x}}"
    folder: pathlib.Path = pathlib.Path("data")
    wait: str = ""

class Unlucky(Exception):
    pass

@hydra.main(version_base=None, config_name="config")
def main(config):
    typed = OmegaConf.to_object(config)
    print("job", HydraConfig.get().job.num, "has", typed.twice)
    facts = {"python": sys.version_info[1], "host": socket.gethostname(), "data": (typed.folder / "a").read_text()}
    facts["resources"] = "ray" in sys.modules and sys.modules["ray"].get_runtime_context().get_assigned_resources()
    out = pathlib.Path(HydraConfig.get().runtime.output_dir)
    (out / "facts.json").write_text(json.dumps(facts))
    (out / "big.bin").write_text("")
    if typed.wait:
        os.system(f"bash -c 'exec -a {typed.wait} sleep 600'")
    if typed.x == 13:
        raise Unlucky("thirteen")
    if typed.x == 14:
        os._exit(7)
    return shapes.Square(typed.x) if typed.x > 100 else (typed.x - 2) ** 2

if __name__ == "__main__":
    OmegaConf.register_new_resolver("twice", lambda number: str(2 * number))
    ConfigStore.instance().store("config", Config)
    from hydra._internal.hydra import Hydra
    sweep = Hydra.multirun
    Hydra.multirun = lambda *a, **k: print("returned", [one.return_value for one in (sweep(*a, **k) or [[]])[0]])
    main()
"""


@pytest.fixture
def application(farcast):
    farcast.write("app.py", APPLICATION)
    farcast.write("shapes.py", "import collections\nSquare = collections.namedtuple('Square', 'side')\n")
    farcast.write("data/a", "read")
    farcast.write("conf/empty.yaml")

    def run(*words, launcher="farcast", status=0, wait=True, **settings):
        command = [
            sys.executable,
            "app.py",
            "-m",
            "-cd=conf",
            f"hydra/launcher={launcher}",
            "hydra.sweep.dir=runs",
            *words,
        ]
        command += [f"hydra.launcher.{key}={value}" for key, value in settings.items()]
        options = {"cwd": farcast.project, "env": farcast.env, "stdin": subprocess.DEVNULL, "text": True}
        if not wait:
            return subprocess.Popen(command, **options)
        done = subprocess.run(command, capture_output=True, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def facts(farcast, folder="0"):
    return json.loads((farcast.project / "runs" / folder / "facts.json").read_text())


def test_folders_and_return_values_are_those_of_the_basic_launcher(farcast, application):
    words = ("x=1,101", "hydra.sweep.subdir=x${x}")
    basic = application(*words, launcher="basic")
    expected = files_in(farcast.project / "runs").keys()
    shutil.rmtree(farcast.project / "runs")
    ours = application(*words)
    assert files_in(farcast.project / "runs").keys() == expected
    for done in (basic, ours):
        assert {"job 1 has 202", "returned [1, Square(side=101)]"} <= {*done.stdout.splitlines()}
    assert [(one["parameters"], one["metrics"]) for one in farcast.trials()] == [
        ({"x": "1"}, {"return_value": 1}),
        ({"x": "101"}, {}),
    ]


def test_an_exception_is_raised_here_after_the_other_jobs_have_run(farcast, application):
    done = application("x=13,14,3", status=1, parallel=1)
    assert 'raise Unlucky("thirteen")' in done.stderr
    assert done.stderr.rstrip().endswith("Unlucky: thirteen")
    assert [(one["state"], one["exit_code"]) for one in farcast.trials()] == [
        ("failed", 1),
        ("failed", 7),
        ("succeeded", 0),
    ]
    assert "left no result: run exited with status 7" in application("x=14", status=1).stderr


def test_a_node_needs_no_farcast_and_may_have_another_python(farcast, application, new_host):
    require((TOOLS / "oldest-python").exists(), "needs Python 3.8 from `scripts/lab install`")
    host = new_host(prepare=f"mount --bind {TOOLS}/oldest-python /opt")
    done = application("x=3,101", target=f"ssh://{host.name}", python="/opt/bin/python")
    assert "returned [1, Square(side=101)]" in done.stdout
    assert facts(farcast, "1") == {"python": 8, "host": host.name, "data": "read", "resources": False}
    assert sorted(path.name for path in (farcast.project / "runs").iterdir()) == ["0", "1", "multirun.yaml"]
    done = application(target=f"ssh://{host.name}", python="/usr/bin/python3", status=1)
    assert "has no Hydra. Name it in `hydra.launcher.dependencies`" in done.stderr


def test_a_stock_host_gets_hydra_and_the_dependencies(farcast, application, shared_hosts, index):
    farcast.write("requirements.txt", "tiny\n")
    farcast.write("shapes.py", "import os\nif 'FARCAST_JOB_ID' in os.environ:\n    import tiny\n")
    settings = {"target": f"ssh://{shared_hosts[0].name}", "dependencies": "requirements.txt"}
    assert "returned [1]" in application("x=3", f"+hydra.launcher.env.PIP_INDEX_URL={index.simple}", **settings).stdout
    assert facts(farcast)["host"] == shared_hosts[0].name


def test_a_file_that_stays_open_from_job_to_job_arrives_as_each_job_left_it(farcast, application):
    opens = "    global log\n    log = globals().get('log') or open(out / 'open.txt', 'w')\n"
    opens += "    print(typed.x, file=log, flush=True)\n    if typed.wait:"
    farcast.write("app.py", APPLICATION.replace("    if typed.wait:", opens))
    application("x=1,3", parallel=1, workdir=".")
    assert (farcast.project / "runs/0/open.txt").read_text() == "1\n"


def test_optuna_finds_the_minimum_through_slurm(farcast, application, slurm):
    sweeper = (
        "hydra/sweeper=optuna",
        "hydra/sweeper/sampler=grid",
        "hydra.sweeper.n_trials=4",
        "hydra.sweeper.n_jobs=2",
    )
    application(
        *sweeper,
        "x=choice(0,2,3,5)",
        target="hpc",
        python=f"{LAB}/bin/python",
        parallel=1,
        **{"slurm.partition": "main"},
    )
    found = yaml.safe_load((farcast.project / "runs/optimization_results.yaml").read_text())
    assert (found["best_params"], found["best_value"]) == ({"x": 2}, 0)
    assert facts(farcast, "3")["host"] in [node.name for node in slurm.nodes]


def test_an_interrupt_cancels_the_jobs(farcast, application, word):
    with application(f"wait={word}-child", wait=False) as process:
        eventually(lambda: processes(f"{word}-child 600"))
        process.send_signal(signal.SIGINT)
    assert (farcast.status()["state"], processes(word)) == ("cancelled", [])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["hydra.launcher.target=nowhere"], "nowhere"),
        (["+hydra.launcher.paralel=2"], "Did you mean `parallel`?"),
        (["hydra.launcher.timeout=soon"], "hydra.launcher: `timeout`"),
        (["+hydra.launcher.job.grase=1"], "Did you mean `grace`?"),
    ],
)
def test_a_bad_setting_is_named_and_launches_nothing(farcast, application, words, said):
    done = application(*words, status=1)
    assert (said in done.stderr, "Traceback" in done.stderr, farcast.jobs()) == (True, False, []), done.stderr


def test_other_applications_import_none_of_farcast(farcast):
    script = (
        "import hydra.core.plugins as p, sys; p.Plugins.instance(); print([m for m in sys.modules if 'farcast' in m])"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert ("farcast_launcher.launchers" in loaded, "'farcast" in loaded, "_batches" in loaded) == (True, False, False)


@pytest.mark.thorough
def test_the_ray_launcher_runs_what_cannot_be_pickled_and_logs_every_line(farcast):
    script = """
import hydra, multiprocessing
QUEUE = multiprocessing.SimpleQueue()
@hydra.main(version_base=None)
def main(cfg):
    QUEUE.put(cfg.x)
    print("final score", QUEUE.get(), end="\\n" * (cfg.x - 1))
if __name__ == "__main__":
    main()
"""
    require_lab()
    command = [sys.executable, farcast.write("queued.py", script), "-m", "hydra/launcher=farcast_ray", "+x=1,2"]
    command.append("+hydra.launcher.ray.init.num_cpus=1")
    done = subprocess.run(command, cwd=farcast.project, env=farcast.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    log = farcast("logs", "last")
    assert [line.partition(" final ")[2] for line in log.stdout.splitlines() if "final" in line] == [
        "score 1",
        "score 2",
    ]
    assert "end of a job" not in log.stdout + log.stderr


def test_the_ray_launcher_passes_on_init_and_remote(farcast, application):
    require_lab()
    words = ("+hydra.launcher.ray.init.resources={slots:2}", "+hydra.launcher.ray.remote.resources={slots:1}")
    done = application("x=3,101", *words, launcher="farcast_ray")
    assert "returned [1, Square(side=101)]" in done.stdout
    assert facts(farcast)["resources"] == {"CPU": 1, "slots": 1}


@pytest.mark.thorough
def test_the_aws_launcher_rents_a_cluster_syncs_and_removes_it(farcast, application, new_cloud, signals, monkeypatch):
    """The file asks for no packages, so the machines' image has to have Hydra and Ray."""
    monkeypatch.setattr(hosts, "PATH", hosts.EQUIPPED)
    cloud = new_cloud("aws")
    farcast.write("secret.txt")
    launcher = {
        "env_setup": {
            "commands": [signals.note("${x} ") + " $(ls)"],
            "pip_packages": dict.fromkeys(("omegaconf", "hydra_core", "ray")),
        },
        "ray": {
            "remote": {"resources": {"worker": 1}},
            "cluster": {
                "min_workers": 1,
                "provider": {"region": "us-east-1"},
                "worker_start_ray_commands": [
                    "ray stop",
                    "ray start --address=$RAY_HEAD_IP:6379 --resources='{\"worker\": 1}'",
                ],
            },
        },
        "sync_up": {"source_dir": ".", "include": ["shapes.py", "data/***", "conf/***"], "exclude": ["*"]},
        "sync_down": {"exclude": ["*.bin"]},
        "logging": {"log_style": "record", "verbosity": 1},
    }
    farcast.write("conf/hydra/launcher/mine.yaml", yaml.safe_dump({"defaults": ["farcast_ray_aws"], **launcher}))
    words = ("x=3,4",)
    assert "add `hydra.launcher.confirm=false`" in application(*words, launcher="mine", status=1).stderr
    assert not cloud.machines
    done = application(*words, launcher="mine", confirm="false", python="python")
    assert ("returned [1, 4]" in done.stdout, "\tDEBUG -- Node 0: setup" in done.stderr) == (True, True)
    assert signals.notes() == ["0  app.py conf data shapes.py"] * 2
    assert (facts(farcast, "1")["resources"]["worker"], list(farcast.project.glob("runs/*/*.bin"))) == (1, [])
    assert (len(cloud.machines), cloud.existing()) == (2, [])
