"""A client for tests to kill. It is forked from a process that has the SDKs loaded, as hundreds are needed."""

import json
import multiprocessing
import os
import pathlib

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["boto3", "httpx", "azure.identity", "google.auth.transport.requests", "google.oauth2.service_account", __name__]
    + ["farcast.controller.loop", "farcast.fleet.offers"]
    + [f"farcast.lifecycle.{name}" for name in ("rented", "actions.collect", "actions.release")]
)


def process(work, driver, *arguments):
    return _forks.Process(target=_enter, args=(work, driver.env, driver.project, arguments))


def run(client, job, cloud):
    client.run(job, on=cloud, yes=True).wait()


def catch_up(client):
    for status in client.jobs():
        client.job(status.id).wait()
    # A minute later, the clouds list all that they were asked for, and the next command finds it.
    for path in pathlib.Path(os.environ["FARCAST_HOME"]).glob("rentals/*.json"):
        if (rental := json.loads(path.read_text()))["state"] == "deleting":
            path.write_text(json.dumps(rental | {"ended": rental["ended"] - 61}))
    client.jobs()


def _enter(work, env, folder, arguments):
    import farcast

    os.environ.update(env)
    os.chdir(folder)
    with farcast.Client() as client:
        work(client, *arguments)
