"""An executor behaves the same on every target."""

import json
import subprocess
import sys

PROGRAM = """
import json, os, signal, sys, traceback
import farcast, helper

class Odd(Exception):
    pass

table = bytes(range(256)) * 4000

def work(data, n, *, scale):
    if n == 3:
        raise Odd(n)
    if n == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return helper.twice(data[n] * scale), os.getpid(), sys.version_info[:2]

with farcast.Executor(1, on=sys.argv[1]) as executor:
    futures = [executor.submit(work, table, n, scale=10) for n in range(9)]
odd, crash = futures[3].exception(), futures[5].exception()
print(json.dumps({
    "results": [future.result() for future in futures if not future.exception()],
    "odd": [type(odd) is Odd, odd.args, "".join(traceback.format_exception(odd))],
    "crash": [type(crash) is farcast.CallError, str(crash)],
}))
"""


def test_calls_share_a_worker_and_each_fails_alone(farcast, target):
    farcast.write("helper.py", "def twice(n): return 2 * n")
    farcast.write("program.py", PROGRAM)
    done = subprocess.run(
        [sys.executable, "program.py", target], cwd=farcast.project, env=farcast.env, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    said = json.loads(done.stdout)
    values, pids, versions = zip(*said["results"], strict=True)
    assert (values, set(map(tuple, versions))) == ((0, 20, 40, 80, 120, 140, 160), {sys.version_info[:2]})
    assert len({*pids[:3]}) == len({*pids[4:]}) == 1
    assert said["odd"][:2] == [True, [3]]
    assert "in work\n" in said["odd"][2]
    assert said["crash"][0]
    assert "the call of work has no result: run was killed by SIGKILL" in said["crash"][1]
    assert [(row["kind"], row["reason"]) for row in farcast.jobs()] == [("sweep", "7 of 9 succeeded, 2 failed")]
    assert not (farcast.project / "farcast-outputs").exists()
