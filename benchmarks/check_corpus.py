"""Times `farcast check` of a corpus of job files against PyYAML's pure-Python `safe_load` of the same files.

    python benchmarks/check_corpus.py [CORPUS] [--rounds N]

Both run as fresh processes, in turns, so both pay for starting Python and both meet the same load on the machine. The
exit status is 1 if the ratio of their medians is over the target.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Report, publish

TARGET = 2.0
LOAD = """
import sys, yaml
for path in sys.argv[1:]:
    with open(path, "rb") as file:
        try:
            yaml.safe_load(file)
        except yaml.YAMLError:
            pass  # Wisp's unquoted templates, which are found only once the whole file is parsed.
print("loaded")
"""


def timed(command: list[str], env: dict[str, str]) -> tuple[float, bytes]:
    start = time.perf_counter()
    ran = subprocess.run(command, env=env, capture_output=True)
    seconds = time.perf_counter() - start
    # The corpus has files with required values left open, for which `check` exits with 2.
    if ran.returncode not in (0, 2) or not ran.stdout:
        sys.exit(f"{command[0]} failed:\n{ran.stderr.decode()}")
    return seconds, ran.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", nargs="?", type=Path, default=Path(__file__).resolve().parents[2] / "shared/corpus")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    index = options.corpus / "SOURCES.tsv"
    if not index.is_file():
        sys.exit(f"{index} does not exist. Name a corpus whose SOURCES.tsv has the columns `file` and `role`.")
    rows = csv.DictReader(index.read_text().splitlines(), delimiter="\t")
    files = [str(options.corpus / row["file"]) for row in rows if row["role"] == "job"]
    check = [str(Path(sys.executable).with_name("farcast")), "check", "--json", *files]
    load = [sys.executable, "-c", LOAD, *files]

    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode. This gives a checkout the same, and the first runs write it.
        env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        env["PYTHONPYCACHEPREFIX"] = cache
        readings = json.loads(timed(check, env)[1])
        timed(load, env)
        rounds = [(timed(check, env)[0], timed(load, env)[0]) for _ in range(options.rounds)]

    checking, loading = map(statistics.median, zip(*rounds, strict=True))
    report = Report()
    report.ratio(f"`check --json` of {len(readings)} job files", checking, "PyYAML's `safe_load`", loading, TARGET)
    publish("check_corpus.py", "\n".join(report.lines))
    return report.missed


if __name__ == "__main__":
    sys.exit(main())
