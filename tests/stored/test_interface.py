"""A program written against the last release finds its functions, commands, JSON keys and routes unchanged."""

import json
import subprocess
import sys

from stored import interface

from driver import require_lab
from fixtures.console import Console

TABLES = (
    ("jobs",),
    ("trials", "swept"),
    ("clusters",),
    ("cost",),
    ("check",),
    ("plan", "--on", "lambda"),
    ("gpus",),
    ("gc", "--dry-run", "--older-than", "0s"),
    ("secrets", "list"),
    ("doctor", "local"),
    ("suite", "tests.yaml", "--on", "local"),
)
"""Every command that takes `--json`."""


def described(farcast, wanted):
    command = [sys.executable, "-P", interface.__file__]
    return json.loads(subprocess.check_output(command, input=json.dumps(wanted), env=farcast.env, text=True))


def keys_in(name, value):
    """Each key's path, and the type of its value unless that is null."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{name}.{key}"
            yield from keys_in(f"{name}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from keys_in(f"{name}[]", inner)
    elif value is not None:
        yield f"{name} is a {'number' if type(value) in (int, float) else type(value).__name__}"


def test_the_python_api_the_commands_the_job_file_and_the_plugin_interface_are_all_there(farcast, as_release):
    with as_release():
        released = described(farcast, None)
    samples = {"JobHandle.wait takes pull=", "Client.tender", "farcast logs --tail VALUE", "job file.resources.gpus"}
    assert samples | {"schedulers.base.Scheduler.let_go"} <= set(released)
    imported = [line.removeprefix("plugins import ") for line in released if line.startswith("plugins import ")]
    assert sorted(set(released) - set(described(farcast, imported))) == []


def test_the_routes_of_the_console_keep_their_parameters_and_keys(farcast, as_release):
    def routes():
        console = Console(farcast)
        document = console("/openapi.json")
        console.stop()
        return set(interface.of_routes(document))

    with as_release():
        released = routes()
    assert {"GET /api/v1/jobs/{} 200.exit_code", "POST /api/v1/jobs/{}/cancel"} <= released
    assert sorted(released - routes()) == []


def test_every_table_keeps_its_json_keys(farcast, as_release, new_cloud):
    require_lab()  # Elsewhere `doctor` would try the machine's own Docker.
    new_cloud("lambda")
    farcast.job_file(run="echo '{\"loss\": 1}' > $FARCAST_OUTPUT_DIR/metrics.json")
    farcast.write("tests.yaml", "[{name: passes, run: 'true'}]")

    def tables():
        printed = {words[0]: farcast(*words, "--json").stdout for words in TABLES}
        return {key for name, text in printed.items() for key in keys_in(name, json.loads(text))}

    with as_release():
        farcast("secrets", "set", "KEY", input="of some length\n")
        farcast("sweep", "name=swept", "env.N=1,2", "-j", 1, "--on", "local")
        farcast("run", "-c", "dev", "--on", "lambda", "-y")
        released = tables()
    assert {name.partition(".")[0].partition("[")[0] for name in released} == {words[0] for words in TABLES}
    assert sorted(released - tables()) == []
