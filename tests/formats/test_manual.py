"""Keeps the manual in step with the model and the readers."""

import re
from pathlib import Path

import pytest

from farcast import plugins
from farcast.formats.shapes import fields_of, is_struct, shape_of
from farcast.formats.writer import tidy
from farcast.model.job import Job

ROOT = Path(__file__).parents[2]
JOB_FILE = (ROOT / "docs/job-file.md").read_text()
PAGES = [ROOT / "docs/job-file.md", ROOT / "docs/formats.md", *sorted(ROOT.glob("docs/formats/*.md"))]
# Sections that the manual describes in words, as having the keys of another.
ALIKE = {"resources.any_of.N", "ray.head.resources", "ray.workers.N.resources"}


def keys_of(struct, prefix=""):
    for key, field in fields_of(struct).items():
        yield prefix + key, field
        shape, path = shape_of(field.annotation), prefix + key
        if shape.kind in (dict, tuple):
            inner = shape.arguments[shape.kind is dict]
            shape, path = shape_of(inner), path + (".PATH" if shape.kind is dict else ".N")
        if is_struct(shape.kind) and path not in ALIKE:
            yield from keys_of(shape.kind, path + ".")


def default_of(field):
    if field.required:
        return "required"
    value = tidy(field.default, field.annotation)
    if value is None or value in ([], {}):
        return ""
    return (
        f"`[{', '.join(value)}]`"
        if isinstance(value, list)
        else f"`{str(value).replace('True', 'true').replace('False', 'false')}`"
    )


def test_the_reference_has_every_key_with_its_default_and_meaning():
    rows = re.findall(r"(?m)^\| `([a-z][\w.]*)` \| [^|]+ \|([^|]*)\| (.+) \|$", JOB_FILE)
    assert {key: (default.strip(), meaning) for key, default, meaning in rows} == {
        key: (default_of(field), shape_of(field.annotation).rules["description"]) for key, field in keys_of(Job)
    }


def test_the_reference_has_every_variable_that_scripts_get():
    source = (ROOT / "src/farcast/runner/job/variables.py").read_text()
    variables = set(re.findall(r'"((?:FARCAST|MASTER|PET)_\w+)":', source))
    assert len(variables) > 10
    assert {name for name in variables if f"`{name}`" not in JOB_FILE} == set()


def test_every_format_has_its_page():
    assert {page.stem for page in PAGES[2:]} == set(plugins.own_names("farcast.formats")) - {"farcast"}


@pytest.mark.parametrize(
    ("page", "sources"),
    [
        ("wisp", ["wisp.py"]),
        ("oumi", ["oumi.py"]),
        ("hyperpod", ["hyperpod.py"]),
        ("ray-suite", ["ray/suite.py", "ray/companions.py", "ray/variants.py"]),
        ("hydra-ray", ["ray/launcher.py", "ray/cluster.py", "ray/machines.py"]),
        ("skypilot", ["skypilot/task.py", "skypilot/resources.py", "skypilot/mounts.py", "skypilot/service.py"]),
        ("dstack", ["dstack/task.py", "dstack/resources.py", "dstack/code.py", "dstack/kinds.py"]),
    ],
)
def test_a_formats_page_names_every_key_that_its_reader_asks_for(page, sources):
    code = "".join((ROOT / "src/farcast/formats" / source).read_text() for source in sources)
    calls = re.findall(r'\.(?:node|text|texts|read|items|entries|section|required|accept)\(((?:"\w+",? ?)+)', code)
    keys = set(re.findall(r"\w+", " ".join(calls)))
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", (ROOT / f"docs/formats/{page}.md").read_text()))))
    assert len(keys) > 8
    assert keys - named == set()
