"""Files with `steps`, and SkyPilot's files with several tasks."""

import jsonschema
import pytest
import yaml

import farcast

FLOW = """\
name: flow
env: {A: 1, B: 2}
timeout: 1h
steps:
  report:
    needs: check
    inputs: {runs: {from: step://train/ckpt}}
    run: report
  train:
    inputs: {data: step://prep}
    env: {B: 3}
    sweep: {env.LR: [1e-3, "it's, text"], env.SEED: range(3)}
    parallel: 2
    target: lab
    run: train
  prep: {run: prep, reuse: true}
  check: check
"""


def read(tmp_path, text, *overrides):
    (tmp_path / "flow.yaml").write_text(text)
    return farcast.check(tmp_path / "flow.yaml", overrides)


def test_steps_take_the_defaults_and_come_after_their_needs(tmp_path):
    reading = read(tmp_path, FLOW, "env.A=9", "steps.prep.timeout=1m")
    steps = {step.name: step for step in reading.pipeline.steps}
    assert (reading.format, reading.warnings, list(steps)[-1]) == ("farcast", (), "report")
    assert {name: step.needs for name, step in steps.items() if step.needs} == {
        "report": ("check", "train"),
        "train": ("prep",),
    }
    train, prep = steps["train"], steps["prep"]
    assert (train.job.name, train.job.env, train.job.timeout) == ("flow.train", {"A": "9", "B": "3"}, 3600)
    assert (train.has_own_target, prep.has_own_target, prep.reuse, prep.job.timeout) == (True, False, (".",), 60)
    assert train.sweep == {"env.LR": ("1e-3", "it's, text"), "env.SEED": ("range(3)",)}
    jsonschema.validate(yaml.safe_load(FLOW), farcast.schema())


def test_a_converted_pipeline_reads_back_as_itself(tmp_path):
    def facts(reading):
        return [(s.name, s.job, s.needs, s.reuse, s.sweep, s.parallel) for s in reading.pipeline.steps]

    before = facts(read(tmp_path, FLOW))
    assert facts(read(tmp_path, farcast.convert(tmp_path / "flow.yaml").text)) == before


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("needs: check", "needs: chek", 6, "needs `chek`, which is no step. Did you mean `check`?"),
        ("needs: check", "need: check", 6, "unknown key `need`. Did you mean `needs`?"),
        ("needs: check", "needs: report", 6, "in a circle: `report` needs `report`."),
        ("{run: prep,", "{needs: [report], run: prep,", 7, "`report` needs `train` needs `prep` needs `report`"),
        ("step://prep}", "step://pre}", 10, "needs `pre`, which is no step. Did you mean `prep`?"),
        ("step://prep}", "step://prep/../x}", 10, "names no part of a step's outputs"),
        ("step://prep}", "'step:///x'}", 10, "Write `step://NAME` or `step://NAME/PATH`"),
        ("ckpt}}", "ckpt, mode: stream}}", 7, "can only be copied"),
        ("range(3)", "range(x)", 12, "`x` is not a number"),
        ("  check: check", "  check: {}", 17, "`run` is missing"),
        ("  check: check", "  check: check\n  a/b: c", 18, "`a/b` cannot name a step"),
        ("timeout: 1h", "timeout: soon", 3, "timeout"),
        ("timeout: 1h", "outputs: {a: step://prep}", 3, "never changes"),
    ],
)
def test_a_mistake_is_one_error_with_its_line(tmp_path, old, new, line, words):
    reading = read(tmp_path, FLOW.replace(old, new))
    (error,) = reading.errors
    assert (error.line, words in error.message, reading.pipeline) == (line, True, None), error


def test_the_limit_on_steps_and_a_step_input_outside_a_pipeline(tmp_path):
    chain = "".join(f"  s{n}: {{needs: s{n + 1}}}\n" for n in range(1999)) + "  s1999: {}\n"
    assert read(tmp_path, f"run: x\nsteps:\n{chain}").pipeline.steps[-1].name == "s0"
    assert "the most is 2,000" in read(tmp_path, f"run: x\nsteps:\n{chain}  more: {{}}\n").errors[0].message
    assert "has no `steps`" in read(tmp_path, "run: x\ninputs: {a: step://b}").errors[0].message


def test_skypilots_tasks_run_one_after_another(tmp_path):
    text = "name: chain\n---\nname: fit it\nresources: {accelerators: A100}\nrun: a\n---\nenvs: {N: 1}\nrun: b\n"
    pipeline = read(tmp_path, text, "envs.N=2").pipeline
    assert [(step.name, step.needs, step.job.env.get("N")) for step in pipeline.steps] == [
        ("fit-it", (), "2"),
        ("task-2", ("fit-it",), "2"),
    ]
    assert (pipeline.name, pipeline.steps[0].job.resources.gpus.count, pipeline.steps[1].job.resources.gpus) == (
        "chain",
        1,
        None,
    )
    assert read(tmp_path, text.replace("{N: 1}", "3")).errors[0].line == 7
