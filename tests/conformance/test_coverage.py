"""No test of this suite can leave a kind of target out without saying why."""

import pytest

from farcast import plugins
from fixtures.targets import KINDS, kinds_for


def test_every_scheduler_that_ships_is_a_kind_of_target():
    assert set(plugins.own_names("farcast.schedulers")) == set(KINDS)


def test_a_test_runs_everywhere_except_where_it_gives_a_reason():
    assert kinds_for([]) == list(KINDS)
    assert kinds_for([pytest.mark.not_on("ray", "pbs", reason="why").mark]) == ["local", "ssh", "slurm", "kubernetes"]


@pytest.mark.parametrize(
    "decorator",
    [pytest.mark.not_on("ray"), pytest.mark.not_on("rey", reason="why"), pytest.mark.thorough, pytest.mark.skip],
    ids=["no reason", "no such kind", "thorough", "skip"],
)
def test_any_other_way_of_leaving_a_target_out_is_refused(decorator):
    with pytest.raises(ValueError, match="not_on"):
        kinds_for([decorator.mark])
