"""The small programs that stand before the real launchers on a job's PATH. Pure."""

from __future__ import annotations

import shlex

_FIND_REAL = """#!/bin/sh
real=
set -f; IFS=:
for folder in $PATH; do
  [ "$folder" != {folder} ] && [ -f "$folder/{name}" ] && [ -x "$folder/{name}" ] && real=$folder/{name} && break
done
unset IFS
"""
_NEEDS_REAL = """[ -n "$real" ] || {{ echo '{name}: command not found' >&2; exit 127; }}
"""
_CALLER = """for python in {python} python3 python; do
  command -v "$python" >/dev/null && exec "$python" -IS {folder}/caller.py {name} "$real" "$@"
done
[ -z "$real" ] || exec "$real" "$@"
echo 'farcast: `{name}` needs a Python in the image.' >&2; exit 127
"""
_ACCELERATE = """[ "${{1-}}" = launch ] || exec "$real" "$@"
case " $* " in *\\ --num[_-]machines*|*\\ --machine[_-]rank*|*\\ --num[_-]processes*) exec "$real" "$@" ;; esac
shift
each=$((FARCAST_GPUS_PER_NODE > 1 ? FARCAST_GPUS_PER_NODE : 1))
# For one process on each node, it starts the script directly, and tells it nothing of the others.
[ $each -gt 1 ] || export RANK=$FARCAST_NODE_RANK WORLD_SIZE=$FARCAST_NUM_NODES LOCAL_RANK=0 LOCAL_WORLD_SIZE=1
exec "$real" launch --num_machines "$FARCAST_NUM_NODES" --machine_rank "$FARCAST_NODE_RANK" \\
  --num_processes $((each * FARCAST_NUM_NODES)) --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" \\
  --deepspeed_multinode_launcher standard "$@"
"""
_DEEPSPEED = """case " $* " in
  *\\ --hostfile*|*\\ -H\\ *|*\\ --num_nodes*|*\\ --no_ssh\\ *|*\\ --include*|*\\ --exclude*) exec "$real" "$@" ;;
  *\\ --num_gpus*|*\\ --num_accelerators*) ;;
  *) # It replaces CUDA_VISIBLE_DEVICES, so it has to be told the GPUs that the job was given.
    case ${{CUDA_VISIBLE_DEVICES:-none}} in *[!0-9,]*) slots={slots} ;; *) slots=$CUDA_VISIBLE_DEVICES ;; esac
    nodes=; for node in {nodes}; do nodes=$nodes@$node:$slots; done
    set -- --include "${{nodes#@}}" "$@" ;;
esac
exec "$real" --hostfile {folder}/deepspeed-hosts --no_ssh --node_rank "$FARCAST_NODE_RANK" \\
  --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" "$@"
"""
_MPIRUN = """case " $* " in *\\ -wd*|*\\ --wd*) exec "$real" "$@" ;; esac
[ -d /proc/self/cwd ] || exec "$real" "$@"
# It would send this folder's path to nodes that have their own. So their daemons start there, and their ranks stay.
export FARCAST_SSH_FOLDER="$PWD"
exec "$real" -wdir /proc/self/cwd "$@"
"""
_PYTHON = """for word; do case $word in -[uOsSBE]) ;; *) break ;; esac; done
case ${{RANK+taken}}:${{word-}} in {scripts}) ;; *) exec "$real" "$@" ;; esac
echo "farcast: $word runs under torchrun, because it would otherwise train alone on each node." >&2
exec "$real" -m torch.distributed.run --no_python "$real" "$@"
"""
_MODULE = """[ -z "$real" ] || exec "$real" "$@"
echo "farcast: \\`{name} $*\\` is skipped, because this machine has no environment modules." >&2
"""
_BODIES = {
    "accelerate": _NEEDS_REAL + _ACCELERATE,
    "deepspeed": _NEEDS_REAL + _DEEPSPEED,
    "mpirun": _NEEDS_REAL + _MPIRUN,
    "mpiexec": _NEEDS_REAL + _MPIRUN,
    "python": _NEEDS_REAL + _PYTHON,
    "python3": _NEEDS_REAL + _PYTHON,
    "module": _MODULE,
    "ml": _MODULE,
}
_MOST_GPUS = 64


def program(name: str, folder: str, python: str, nodes: int, gpus: int, scripts: list[str]) -> str:
    """`scripts` are the files that `python` has to start through torchrun."""
    return (_FIND_REAL + _BODIES.get(name, _CALLER)).format(
        name=name,
        folder=shlex.quote(folder),
        python=python and shlex.quote(python),
        nodes=" ".join(f"node{rank}" for rank in range(nodes)),
        scripts="|".join(shlex.quote(f":{script}") for script in scripts),
        slots=",".join(map(str, range(gpus or 1))),
    )


def deepspeed_hosts(nodes: int) -> str:
    """DeepSpeed connects to none of these, and checks the numbers of GPUs against their slots."""
    return "".join(f"node{rank} slots={_MOST_GPUS}\n" for rank in range(nodes))


def bash_start(folder: str, names: list[str], earlier: str | None, *, survives_warnings: bool) -> str:
    """Returns what each bash reads first. Its functions win even after a script has activated another environment."""
    lines = [f"[ ! -f {shlex.quote(earlier)} ] || . {shlex.quote(earlier)}"] if earlier else []
    lines += [f'{name}() {{ {shlex.quote(folder)}/{name} "$@"; }}' for name in names]
    if survives_warnings:
        lines.append("trap : USR1 USR2")
    return "".join(f"{line}\n" for line in lines)
