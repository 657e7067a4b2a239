"""With `nodes: 2` and no flags, each real framework forms one group. Every process prints a sum over all of them."""

import importlib.util
import re
import shutil

import pytest

from driver import require
from farcast.runner.launchers.trainers import started_alone
from lab import LAB, containers, kubernetes

REDUCE = """
def report():
    import atexit, os, torch, torch.distributed as group
    # Gloo's threads abort the process if they free a tensor while Python is exiting.
    global total
    atexit.register(lambda: group.is_initialized() and group.destroy_process_group())
    total = torch.tensor([group.get_rank() + 1])
    group.all_reduce(total)
    os.write(1, f"rank {group.get_rank()} of {group.get_world_size()} sums {total.item()}\\n".encode())
"""
PLAIN = "import torch.distributed\ntorch.distributed.init_process_group('gloo')\nreport()"
ACCELERATE = "from accelerate import Accelerator\nkept = Accelerator(cpu=True)\nreport()"
TRAINER = """
import torch, transformers
class Line(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}
settings = transformers.TrainingArguments("out", use_cpu=True, max_steps=1, report_to=[], save_strategy="no")
transformers.Trainer(Line(1, 1), settings, train_dataset=[{"x": torch.ones(1)}] * 16).train()
report()
"""
MPI = """
import os, torch.distributed
ranks = {name: int(os.environ[f"OMPI_COMM_WORLD_{part}"]) for name, part in [("rank", "RANK"), ("world_size", "SIZE")]}
torch.distributed.init_process_group("gloo", **ranks)
report()
"""
LIGHTNING = """
import os, torch, pytorch_lightning as lightning
class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)
    def training_step(self, batch, _):
        report()
        return self.line(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
sizes = {"devices": int(os.environ.get("DEVICES", 1)), "num_nodes": int(os.environ["FARCAST_NUM_NODES"])}
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", max_steps=1, barebones=True, **sizes)
trainer.fit(Line(), torch.utils.data.DataLoader(torch.ones(8, 1)))
"""
CASES = {
    "torchrun": ("torchrun fit.py", PLAIN),
    "srun-torchrun": ("srun torchrun fit.py", PLAIN),
    "accelerate": ("accelerate launch fit.py", ACCELERATE),
    "trainer": ("accelerate launch fit.py", TRAINER),
    "plain-trainer": ("python3 -u fit.py", TRAINER),
    "deepspeed": ("deepspeed fit.py", PLAIN),
    "lightning": ("python3 fit.py", LIGHTNING),
    "mpirun": ("mpirun python3 fit.py", MPI),
}
PROGRAMS = {
    "torchrun": "torch.distributed.run",
    "accelerate": "accelerate.commands.accelerate_cli",
    "deepspeed": "deepspeed.launcher.runner",
}
ALWAYS = {
    *(("ssh", name) for name in ("accelerate", "deepspeed", "lightning", "mpirun", "plain-trainer")),
    ("slurm", "srun-torchrun"),
    ("podman", "srun-torchrun"),
}
BOTH = ["rank 0 of 2 sums 3", "rank 1 of 2 sums 3"]


@pytest.fixture
def train(farcast):
    """The job activates an environment by itself, which puts the real launchers first on its PATH."""
    require(
        all(map(importlib.util.find_spec, ["accelerate", "deepspeed", "pytorch_lightning"])), "needs the `lab` extra"
    )
    for name, module in PROGRAMS.items():
        farcast.write(
            f"bin/{name}", f"#!/bin/sh\n'''exec' python3 \"$0\" \"$@\"\n' '''\nfrom {module} import main\nmain()\n"
        ).chmod(0o755)

    def train(target, name, nodes=2, image=None, **env):
        command, program = CASES[name]
        farcast.write("fit.py", REDUCE + program)
        env |= {"PYTHONPATH": f"{LAB}/packages", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        memory = {"memory": "4GB"} if target == "hpc" else {}
        farcast.job_file(nodes=nodes, image=image, env=env, resources=memory, run=f"PATH=$PWD/bin:$PATH\n{command}")
        return sorted(re.findall(r"rank \d.*", farcast("run", "--on", target).stdout))

    return train


def matrix(*places):
    return [
        pytest.param(place, name, marks=() if (place, name) in ALWAYS else pytest.mark.thorough)
        for place in places
        for name in CASES
    ]


@pytest.mark.parametrize(("kind", "name"), matrix("ssh", "slurm", "kubernetes"))
def test_two_nodes_form_one_group(request, train, kind, name):
    target = request.getfixturevalue(f"{kind}_target")
    image = kubernetes.mpi_image() if (kind, name) == ("kubernetes", "mpirun") else None
    assert train(target, name, image=image) == BOTH


@pytest.mark.parametrize(("engine", "name"), matrix("podman", "apptainer"))
@pytest.mark.thorough
def test_two_containers_form_one_group(farcast, train, new_host, new_slurm, engine, name):
    """Podman runs on SSH hosts, and Apptainer on Slurm. Both have Farcast's own `srun`."""
    require(shutil.which("podman") and containers.APPTAINER.exists(), "needs podman and apptainer")
    if engine == "podman":
        pair = [containers.equip(new_host(prepare=containers.prepare(engine)), engine).name for _ in range(2)]
        target = farcast.add_target("pair", type="ssh", hosts=pair)
    else:
        containers.equip(new_slurm(prepare=containers.prepare(engine)), engine)
        target = "hpc"
    image = {"name": containers.python_image(mpi=name == "mpirun"), "mounts": [f"{LAB}/packages:{LAB}/packages:ro"]}
    assert train(target, name, image=image) == BOTH


@pytest.mark.parametrize(
    ("script", "program", "expected"),
    [
        ("cd . && A=1 python -u fit.py --x", "from trl import SFTTrainer\nSFTTrainer()", {"fit.py": "python"}),
        ("exec python3 ./fit.py", "import accelerate\naccelerate.Accelerator()", {"./fit.py": "python3"}),
        ("python fit.py $NODE_RANK", TRAINER, {}),
        ("python fit.py", "import transformers\n" + LIGHTNING, {}),
        ("python fit.py", "import transformers\ntransformers.pipeline()", {}),
        ("torchrun --no_python python fit.py; python absent.py", TRAINER, {}),
    ],
)
def test_only_a_trainer_that_nothing_gives_a_rank_is_started_through_torchrun(tmp_path, script, program, expected):
    (tmp_path / "fit.py").write_text(program)
    assert started_alone(script, {"FARCAST_WORKSPACE": str(tmp_path)}) == expected


def test_lightning_starts_a_process_for_each_device_on_slurm(train, slurm_target):
    assert train(slurm_target, "lightning", nodes=1, DEVICES="2") == BOTH


def test_a_launcher_that_cannot_be_told_of_the_other_nodes_gets_a_warning(farcast):
    farcast.job_file(nodes=2, run="true || uv run accelerate launch fit.py")
    assert "`uv run accelerate launch` does not learn of the job's other nodes" in farcast("run").stderr
