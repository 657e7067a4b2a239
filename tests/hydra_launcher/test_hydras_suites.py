"""Hydra's own tests of a launcher."""

import pytest
from hydra.test_utils import launcher_common_tests as common

from driver import require_lab
from lab import LAB


@pytest.fixture(autouse=True)
def own_home(farcast, monkeypatch):
    for name in ("FARCAST_HOME", "FARCAST_CLOUDS"):
        monkeypatch.setenv(name, farcast.env[name])
    monkeypatch.chdir(farcast.project)


@pytest.mark.parametrize(("launcher_name", "overrides"), [("farcast", [])])
class TestHere(common.LauncherTestSuite):
    pass


@pytest.mark.parametrize("launcher_name", ["farcast"])
class TestOverSsh(common.LauncherTestSuite):
    @pytest.fixture
    def overrides(self, ssh_target):
        return [f"hydra.launcher.target={ssh_target}", f"hydra.launcher.python={LAB}/bin/python"]


@pytest.mark.parametrize(("launcher_name", "overrides"), [("farcast", ["hydra.sweeper.max_batch_size=2"])])
class TestInBatches(common.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=farcast"])])
class TestAsAScript(common.IntegrationTestSuite):
    pass


@pytest.mark.thorough
@pytest.mark.parametrize(("launcher_name", "overrides"), [("farcast_ray", ["+hydra.launcher.ray.init.num_cpus=1"])])
class TestOnRay(common.LauncherTestSuite):
    @pytest.fixture(autouse=True)
    def offline(self):
        require_lab()
