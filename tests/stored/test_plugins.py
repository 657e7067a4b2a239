"""Plugins written for the last release work unchanged. Each test also runs on that release, to prove the plugin."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from driver import eventually
from farcast.schedulers.base import Scheduler
from farcast.schedulers.capabilities import WithQueue, WithTransientNodes
from farcast.schedulers.kubernetes.scheduler import KubernetesScheduler


@pytest.fixture(params=["release", "checkout"])
def plugged(request, farcast, as_release):
    version = as_release() if request.param == "release" else contextlib.nullcontext()
    with version, farcast.with_python_path(Path(__file__).with_name("plugins")):
        yield farcast


class Shelf:
    """Where the old scheduler keeps its boxes and its ledger."""

    def __init__(self, folder):
        self.folder = folder

    def calls(self):
        return (self.folder / "ledger").read_text().splitlines()

    def boxes(self):
        return list(self.folder.glob("box-*"))


@pytest.fixture
def shelf(plugged, tmp_path):
    (folder := tmp_path / "shelf").mkdir()
    plugged.add_target("boxes", type="boxes", shelf=str(folder))
    yield Shelf(folder)
    shutil.rmtree(plugged.home)  # The driver would clean up in this process, which has no such plugin.


def test_a_reader_is_found_and_its_warnings_name_the_line(plugged):
    plugged.write("soup.yaml", "recipe:\n  title: soup\n  oven: hot\n  ingredients: {SALT: 1.50}\n  cook: echo $SALT\n")
    done = plugged("run", "soup.yaml", "--on", "local")
    assert (done.stdout, plugged.status()["name"]) == ("1.50\n", "soup")
    assert "soup.yaml:3:" in done.stderr
    assert "every node is warm" in done.stderr


def test_a_provider_is_quoted_rents_a_machine_and_deletes_it(plugged, new_cloud, catalog):
    cloud = new_cloud("lambda")
    cloud.strict = False  # The plugin's own cloud needs no instance type.
    shutil.copytree(catalog / "lambda", catalog / "tinycloud")
    plugged.env["TINYCLOUD_URL"] = cloud.url
    plugged.job_file(run="echo rented | tee $FARCAST_OUTPUT_DIR/result")
    assert plugged("run", "--on", "tinycloud", "-y").stdout == "rented\n"
    assert (plugged.status()["target"], plugged.outputs()) == ("tinycloud", {"result": "rented\n"})
    assert (len(cloud.machines), cloud.existing()) == (1, [])


def test_a_scheduler_is_told_to_let_go_once_the_log_and_the_outputs_are_safe(plugged, shelf):
    plugged.job_file(run="echo boxed | tee $FARCAST_OUTPUT_DIR/result")
    assert plugged("run", "--on", "boxes", "-c", "dev").stdout == "boxed\n"
    assert (shelf.calls(), shelf.boxes()) == (["place", "let_go"], [])
    assert (plugged.outputs(), plugged("logs", "last").stdout) == ({"result": "boxed\n"}, "boxed\n")
    plugged("down", "dev", "-y")
    assert shelf.calls()[2:] == ["release dev"]
    assert json.loads(plugged("clusters", "--json").stdout) == []


def test_a_scheduler_places_the_lanes_of_a_sweep(plugged, shelf):
    plugged.job_file(run="echo $N > $FARCAST_OUTPUT_DIR/n")
    plugged("sweep", "env.N=a,b", "--on", "boxes")
    assert (shelf.calls(), shelf.boxes()) == (["place", "place_lanes", "let_go"], [])
    assert plugged.outputs() == {"0/n": "a\n", "1/n": "b\n"}


def test_a_scheduler_is_told_to_forgo_the_nodes_of_a_retry_that_was_cancelled(plugged, shelf):
    loses_its_runner = f"touch {shelf.folder}/sold-out; kill -KILL $PPID; sleep 1000"
    plugged.job_file(retry=2, run=loses_its_runner)
    client = plugged.start("run", "--on", "boxes")
    eventually(lambda: (shelf.folder / "ledger").exists() and shelf.calls() == ["place", "let_go", "place"])
    cancel = "import farcast; farcast.Client().job('last').cancel(wait=False)"
    subprocess.run([sys.executable, "-c", cancel], env=plugged.env, check=True)
    (shelf.folder / "sold-out").unlink()
    assert client.wait() == 130
    assert (shelf.calls()[3], shelf.boxes()) == ("forgo", [])


def test_an_old_override_in_a_subclass_or_a_mixin_answers_to_the_new_name():
    class Audited:
        def forgo(self):
            return "audited"

    class Custom(Audited, KubernetesScheduler):
        has_queue, is_transient = True, False

        def let_go(self, launch):
            return "own"

    custom = object.__new__(Custom)
    assert (custom.abort_placement(), custom.release_launch(None)) == ("audited", "own")
    assert super(Custom, custom).let_go.__func__ is KubernetesScheduler.release_launch is not Scheduler.release_launch
    assert (isinstance(custom, WithQueue), isinstance(custom, WithTransientNodes)) == (True, False)
