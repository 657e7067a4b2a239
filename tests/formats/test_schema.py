import pytest
import yaml
from jsonschema import Draft202012Validator

from farcast.api.files import convert, schema
from farcast.model.job import long_form

VALIDATOR = Draft202012Validator(schema())


def test_the_schema_is_a_valid_one_that_describes_every_key():
    Draft202012Validator.check_schema(schema())
    assert [VALIDATOR.is_valid(file) for file in ({"name": "a"}, {"run": "a"}, {"steps": {"a": "b"}})] == [0, 1, 1]
    assert all(key["description"] for key in schema()["properties"].values())


def test_short_and_long_forms_of_every_sample_are_valid(desk, sample, format):
    short = yaml.safe_load(convert(desk.write("job.yaml", sample(format))).text)
    forms = (short if isinstance(short, list) else [short]) + [long_form(job) for job in desk.jobs(sample(format))]
    assert [error.message for form in forms for error in VALIDATOR.iter_errors(form)] == []


def test_a_file_as_people_write_it_is_valid(sample):
    assert VALIDATOR.is_valid(yaml.safe_load(sample("farcast")))


@pytest.mark.parametrize(
    "text",
    [
        "name: a",
        "run: x\nnodse: 2",
        "run: x\nnodes: 0",
        "run: x\nrun_on: some",
        "run: x\nresources: {gpu: 1}",
        "run: x\nenv: {1A: x}",
        "run: x\ninputs: {a: {mode: copy}}",
        "run: x\noutputs: {../a: b}",
    ],
)
def test_the_schema_and_the_reader_refuse_the_same_files(desk, text):
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
    assert not desk.read(text, format="farcast").ok
