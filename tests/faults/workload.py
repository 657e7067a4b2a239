"""The job of a round. Each run of its script testifies to what it did, in a folder that no fault touches."""

import random
from dataclasses import dataclass

from lab import containers

EXIT_CODE = 7
DATA = random.Random(0).randbytes(150_000)

_SCRIPT = r"""
run=${FARCAST_TRIAL:-0}-$FARCAST_ATTEMPT-$FARCAST_NODE_RANK-$SRANDOM
testify() { echo "$*" >> "$WITNESS/$run"; }
say() { echo "line $run $((++lines)) $TOKEN"; testify said; }
save() {
  if { echo "$run" && cat "$SOURCE"; } > "$1/$run.part" && mv "$1/$run.part" "$1/$run.$2"; then testify saved "$2"; fi
}
testify started "$HOSTNAME"
setsid sleep 999 &
say
save "$FARCAST_OUTPUT_DIR" first
if (( FAILS_FIRST && FARCAST_ATTEMPT == 1 )); then status=$EXIT_CODE; else status=0; fi
if (( !status || ATTEMPTS == 1 )); then
  until [ -e "$WITNESS/go" ]; do say; sleep 0.3; done
fi
mkdir -p out && save out last
say
testify exited $status
exit $status
"""


@dataclass(frozen=True)
class Run:
    """One trial's attempt on one node."""

    trial: int
    attempt: int
    rank: int
    mark: int
    """Tells it from a second run of the same attempt."""
    lines: int
    saved: tuple[str, ...]
    status: int | None
    host: str = ""

    @property
    def name(self):
        return f"{self.trial}-{self.attempt}-{self.rank}-{self.mark}"


def job(plan, witness, bucket=None):
    env = {"WITNESS": witness, "SOURCE": "mounted/data" if plan.mount else "data", "EXIT_CODE": EXIT_CODE}
    env |= {"FAILS_FIRST": int(plan.fails_first), "ATTEMPTS": plan.attempts}
    found = {"name": plan.name, "project": "faults", "nodes": plan.nodes, "retry": plan.attempts, "grace": 1}
    found |= {"env": {name: str(value) for name, value in env.items()}, "secrets": ["TOKEN"]}
    found |= {"outputs": {"out": "./results"}, "run": _SCRIPT}
    if plan.container:
        found["image"] = {"name": containers.IMAGE, "mounts": [str(witness)]}
    if plan.mount:
        found["inputs"] = {"mounted": {"from": bucket, "mode": "stream"}}
    return found


def runs(witness):
    found = []
    for path in sorted(witness.glob("*-*-*")):
        said = [line.split() for line in path.read_text().splitlines()]
        saved = tuple(words[1] for words in said if words[0] == "saved")
        status = next((int(words[1]) for words in said if words[0] == "exited"), None)
        host = next((words[-1] for words in said if words[0] == "started"), "")
        found.append(Run(*map(int, path.name.split("-")), said.count(["said"]), saved, status, host))
    return found


def content(run):
    return f"{run}\n".encode() + DATA
