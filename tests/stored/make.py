"""Keeps what this version stores, for later ones to open.

    PYTHONPATH=tests scripts/lab run .venv/bin/python tests/stored/make.py

Run it once for each release that changes a stored format, and never replace an archive that has been released.
Also put the release's wheel beside it (`pip wheel --no-deps -w tests/stored .`), and name it in `fixtures/release.py`.
"""

import shutil
import tarfile
from pathlib import Path

from driver import Farcast, eventually
from farcast import __version__
from lab import LAB

PLACE = LAB / "stored"
"""The store names folders by their whole paths, so an archive is unpacked where it was made."""
CONFIGURATION = """\
version: 1
targets:
  lab: {type: ssh, hosts: [gpu1, {host: me@gpu2, address: 10.0.0.2}], root: /scratch/farcast, ports: 20000-20999}
  hpc: {type: slurm, host: login.example.org, partition: gpu, account: project}
  big: {type: pbs, host: pbs.example.org, queue: debug, account: project}
  kube: {type: kubernetes, context: prod, namespace: ml}
  rays: {type: ray, address: "http://head.example.org:8265"}
"""


def make(farcast):
    farcast.env = {"PATH": "/usr/bin:/bin", "FARCAST_HOME": str(farcast.home), "FARCAST_CLOUDS": ""}
    (farcast.home / "config.yaml").write_text(CONFIGURATION)
    farcast("secrets", "set", "KEY", input="kept-since-the-release\n")
    farcast.write("code.txt", "as submitted\n")
    run = "cat code.txt; echo ${#KEY} >&2; mkdir out; echo $N > out/n; echo {} > $FARCAST_OUTPUT_DIR/metrics.json"
    farcast.job_file(target="local", secrets=["KEY"], env={"N": 0}, setup="true", outputs={"out": "got"}, run=run)
    farcast("run", "name=delivered", "-c", "kept", "teardown=echo torn down")
    farcast("sweep", "name=swept", "env.N=1,2,3", "-j", 1, f"run='{run}; [ $N != 2 ]'", status=1)
    farcast.await_state(farcast.submit("name=waiting", "env.N=7", f"run={run}; exit 3"), "failed")
    waits = f"echo begun; until [ -e {PLACE}/go ]; do sleep 0.05; done; echo ended > $FARCAST_OUTPUT_DIR/last"
    job = farcast.submit("name=running", "secrets=[]", f"run={waits}")
    eventually(lambda: farcast.status(job)["state"] == "running")
    return job


def anonymous(member):
    is_cache = "__pycache__" in member.name or member.name.endswith("-journal")
    return None if is_cache else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    PLACE.mkdir()
    running = make(driver := Farcast(PLACE))
    with tarfile.open(Path(__file__).with_name(f"{__version__}.tar.xz"), "w:xz") as archive:
        archive.add(PLACE, ".", filter=anonymous)
    driver("cancel", running)
    shutil.rmtree(PLACE)
