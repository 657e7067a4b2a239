"""The examples that people copy. Those that a page runs are in `manual/`."""

import json
import os
import re
import subprocess
import sys

import pytest

from driver import require
from lab import LAB

TINY_MODEL = """
import transformers
shape = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 384, "bos_token_id": 1, "eos_token_id": 1}
transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)).save_pretrained("tiny")
transformers.ByT5Tokenizer().save_pretrained("tiny")
"""


def test_hello_fits_its_line(farcast):
    farcast.copy_example("hello", "hello")
    assert "step  100" in farcast("run", "hello", "env.STEPS=100").stdout
    assert json.loads((farcast.project / "hello/results/model.json").read_text())["slope"] == pytest.approx(3, abs=0.2)


@pytest.mark.thorough
def test_fine_tuning_goes_on_from_its_checkpoint(farcast):
    """With a model of the same architecture and random weights, since the lab reaches no hub."""
    require((LAB / "packages/transformers").exists(), "needs the lab, with transformers")
    farcast.copy_example("finetune")
    farcast.env |= {"PATH": f"{os.path.dirname(sys.executable)}:{farcast.env['PATH']}", "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", TINY_MODEL], cwd=farcast.project, env=farcast.env, check=True)
    stopped = "run=python3 train.py | while read -r l; do echo $l; [[ $l != 'step 10 '* ]] || pkill -g 0 python3; done"
    done = farcast("run", "env.MODEL=tiny", "env.LR=1e-2", "env.STEPS=200", "retry.when=[failure]", stopped)
    assert 10 <= int(re.search(r"attempt 2 goes on after step (\d+)", done.stdout)[1]) < 200
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] / 2
    assert (farcast.project / "results/model/model.safetensors").exists()
