"""Keeps the manual in step with the model and the readers."""

import re
from pathlib import Path

import pytest

from farcast import plugins

ROOT = Path(__file__).parents[2]
JOB_FILE = (ROOT / "docs/job-file.md").read_text()
PAGES = [ROOT / "docs/job-file.md", ROOT / "docs/formats.md", *sorted(ROOT.glob("docs/formats/*.md"))]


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
