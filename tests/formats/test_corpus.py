"""Public files of the other launchers, which are kept beside the repository and read in place."""

import csv
from pathlib import Path

import pytest

from farcast.api.files import check, convert

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
REQUIRED = ["training_cfg.entry_script=a.py", "cluster.instance_type=p5.48xlarge", "base_results_dir=/r", "container=c"]


def files(role):
    if not CORPUS.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip(reason="there is no ../shared/corpus"))]
    rows = csv.DictReader((CORPUS / "SOURCES.tsv").read_text().splitlines(), delimiter="\t")
    return [row["file"] for row in rows if row["role"] == role]


@pytest.mark.parametrize("file", files("job"))
def test_a_job_passes_and_survives_conversion(desk, file):
    overrides = REQUIRED if file.startswith("hyperpod") else []
    reading = check(CORPUS / file, overrides)
    assert reading.errors == ()
    # Oumi's own repository also holds a plain SkyPilot task.
    assert reading.format == ("skypilot" if file.endswith("__sky.yaml") else file.partition("/")[0])
    assert desk.jobs(convert(CORPUS / file, overrides).text.encode()) == reading.jobs


@pytest.mark.parametrize("file", files("not-a-job"))
def test_another_kind_of_file_is_run_or_refused_by_name(file):
    kind = next(line[5:].strip() for line in (CORPUS / file).read_text().splitlines() if line.startswith("type:"))
    reading = check(CORPUS / file)
    if kind in ("service", "dev-environment"):
        assert (reading.errors, len(reading.jobs)) == ((), 1)
    else:
        assert [f"dstack {kind}" in error.message for error in reading.errors] == [True]


@pytest.mark.parametrize("file", files("part"))
def test_a_part_of_a_suite_points_to_the_suite(file):
    reading = check(CORPUS / file)
    if file.startswith("hydra"):
        assert (reading.format, reading.errors) == ("hydra-ray", ())
    else:
        assert ["Give the suite" in error.message for error in reading.errors] == [True]
