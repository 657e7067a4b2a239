"""A repeated key means what it means to the format's own tool."""

import pytest

SUITE = "- name: a\n  cluster: {cluster_compute: nodes.yaml}\n  run:\n    script: first\n    script: second\n"


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (SUITE, "`script` is on line 4 and again on line 5"),
        ("type: task\ncommands: [first]\ncommands: [second]\n", "2 and"),
    ],
)
def test_ray_and_dstack_take_the_last(desk, text, lines):
    desk.write("nodes.yaml", "max_workers: 0\n")
    assert lines in desk.warning(text).message
    assert desk.job(text).run.strip() == "second"


def test_so_does_a_file_that_a_suite_names(desk):
    desk.write("nodes.yaml", "region: first\nregion: second\n")
    text = SUITE.replace("    script: first\n", "")
    assert "in nodes.yaml, line 2: `region` is on line 1 and again on line 2" in desk.warning(text).message
    assert desk.job(text).resources.regions == ("second",)


@pytest.mark.parametrize("start", ["nodes: 1", "num_nodes: 1", "working_dir: ."])
def test_the_other_formats_refuse_it(desk, start):
    assert "duplicate key `run`, first given on line 2" in desk.error(f"{start}\nrun: first\nrun: second\n").message
