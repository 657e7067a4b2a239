"""With `nodes: 2` and no flags, each real framework forms one group. Every process prints a sum over all of them."""

import importlib.util
import re

import pytest

from driver import require
from lab import LAB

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
    "deepspeed": ("deepspeed fit.py", PLAIN),
    "lightning": ("python3 fit.py", LIGHTNING),
    "mpirun": ("mpirun python3 fit.py", MPI),
}
PROGRAMS = {
    "torchrun": "torch.distributed.run",
    "accelerate": "accelerate.commands.accelerate_cli",
    "deepspeed": "deepspeed.launcher.runner",
}
ALWAYS = {("ssh", "accelerate"), ("ssh", "deepspeed"), ("ssh", "lightning"), ("slurm", "srun-torchrun")}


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

    def train(target, name, nodes=2, **env):
        command, program = CASES[name]
        farcast.write("fit.py", REDUCE + program)
        env |= {"PYTHONPATH": f"{LAB}/packages", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        memory = {"memory": "4GB"} if target == "hpc" else {}
        farcast.job_file(nodes=nodes, env=env, resources=memory, run=f"PATH=$PWD/bin:$PATH\n{command}")
        return sorted(re.findall(r"rank \d.*", farcast("run", "--on", target).stdout))

    return train


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=() if (kind, name) in ALWAYS else pytest.mark.thorough)
        for kind in ("ssh", "slurm", "kubernetes")
        for name in CASES
        if (kind, name) != ("kubernetes", "mpirun")  # The pods' image has no MPI.
    ],
)
def test_two_nodes_form_one_group(request, train, kind, name):
    assert train(request.getfixturevalue(f"{kind}_target"), name) == ["rank 0 of 2 sums 3", "rank 1 of 2 sums 3"]


def test_lightning_starts_a_process_for_each_device_on_slurm(train, slurm_target):
    assert train(slurm_target, "lightning", nodes=1, DEVICES="2") == ["rank 0 of 2 sums 3", "rank 1 of 2 sums 3"]


def test_a_launcher_that_cannot_be_told_of_the_other_nodes_gets_a_warning(farcast):
    farcast.job_file(nodes=2, run="true || uv run accelerate launch fit.py")
    assert "`uv run accelerate launch` does not learn of the job's other nodes" in farcast("run").stderr
