"""The boot script and the timer on a real machine, behind the stand-in for AWS. It takes many minutes."""

import subprocess

import pytest

from driver import eventually
from lab.clouds.qemu import IMAGE, RealMachine

SCRIPT = """
if [ ! -e /mnt/persistent/before ]; then
  echo kept > /mnt/persistent/before; sync; echo ready for the reset; sleep 10000
fi
cd "$FARCAST_OUTPUT_DIR"
cp /mnt/persistent/before .
findmnt -n -o FSTYPE /mnt/persistent > disk
systemctl is-active farcast-watchdog > timer
tiny > package
"""


@pytest.mark.thorough
@pytest.mark.timeout(3600)
def test_a_real_machine_boots_survives_a_reset_and_ends_itself_with_no_client(farcast, new_cloud, index):
    if not (IMAGE / "disk.img").exists():
        pytest.skip("needs the image that `scripts/lab-machine` builds")
    cloud = new_cloud("aws")
    cloud.machine_type = RealMachine
    farcast.env |= index.variables
    farcast.job_file(run=SCRIPT, dependencies=["tiny"], resources={"persistent_disk": 1}, idle_timeout=60)
    first = farcast.submit("-y", "--on", "aws", "-c", "real")
    eventually(lambda: "ready for the reset" in farcast("logs", first).stdout, 600)
    (machine,), (config,) = cloud.existing(), (farcast.home / "ssh").glob("*.conf")

    machine.reset()
    ssh = ["ssh", "-F", config, "real", "mountpoint /mnt/persistent"]
    eventually(lambda: machine.boots() == 2 and subprocess.run(ssh, capture_output=True).returncode == 0, 900)
    farcast("wait", first, status=125)
    assert farcast.status(first)["state"] == "lost"

    # Nobody fetches this job's outputs, so the timer may only stop the machine.
    second = farcast.submit("-c", "real")
    eventually(lambda: cloud.states() == ["stopped"], 900)
    farcast("wait", second)
    assert farcast.outputs(second) == {
        "before": "kept\n",
        "disk": "ext4\n",
        "timer": "active\n",
        "package": "tiny 1.0\n",
    }

    eventually(lambda: not cloud.existing(), 900)
    assert (machine.boots(), len(cloud.machines)) == (3, 1)
