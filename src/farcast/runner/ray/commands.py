"""The script that starts Ray on one node. Pure.

A job's own `start` script calls the same `ray` function as Farcast's. It keeps the script's options, but for those that
say where Ray is, and makes `ray stop` do nothing: that would also end the Ray of every other job on the host.
"""

from __future__ import annotations

import json
import shlex

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NOT_INSTALLED = 127
TOO_SLOW = 75
"""The script's status if Ray has given up waiting for its own processes. No setting extends its 30 seconds for that."""

_OPTIONS = {"CPU": "num-cpus", "GPU": "num-gpus", "memory": "memory", "object_store_memory": "object-store-memory"}
_FUNCTION = """ray() {{
  case $1 in stop) return ;; start) shift ;; *) command ray "$@"; return ;; esac
  (unset -f ray; command -v ray >/dev/null) || exit {not_installed}
  skip=
  for word; do
    shift
    if [ -n "$skip" ]; then skip=; continue; fi
    case $word in
      --autoscaling-config | --address | --port) skip=1 ;;
      --autoscaling-config=* | --address=* | --port=* | --block | --head) ;;
      *) set -- "$@" "$word" ;;
    esac
  done
  command ray start {defaults} "$@" {fixed} >{log} 2>&1 && return
  cat {log} >&2
  ! grep -q 'timed out during startup' {log} || exit {too_slow}
  return 1
}}
[ -z "${{BASH_VERSION-}}" ] || export -f ray
mkdir -p -m 700 {temp}
"""


def start_script(own: str | None, provides: dict[str, Any], fixed: list[str], temp: str, files: dict[str, str]) -> str:
    """`fixed` are the options that win over those of the job's `own` script. `files` are written to `temp` first."""
    defaults = [f"--{option}={int(provides[name])}" for name, option in _OPTIONS.items() if name in provides]
    if custom := {name: amount for name, amount in provides.items() if name not in _OPTIONS}:
        defaults.append(f"--resources={json.dumps(custom)}")
    # The kernel's choice of ports cannot collide with another job's, as Ray's fixed ones would.
    defaults += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    function = _FUNCTION.format(
        not_installed=NOT_INSTALLED,
        too_slow=TOO_SLOW,
        defaults=shlex.join(defaults),
        fixed=shlex.join([*fixed, f"--temp-dir={temp}"]),
        log=shlex.quote(f"{temp}/start.log"),
        temp=shlex.quote(temp),
    )
    writes = "".join(
        f"printf %s {shlex.quote(text)} >{shlex.quote(f'{temp}/{name}')}\n" for name, text in files.items()
    )
    return function + writes + (own or "ray start")
