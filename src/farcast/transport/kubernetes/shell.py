"""Runs a script in a pod, as `kubectl exec -i` does.

Usage: python -m farcast.transport.kubernetes.shell KUBECONFIG CONTEXT POD_PATH CONTAINER TERMINAL SCRIPT
"""

import json
import os
import signal
import sys
import termios
import tty

from farcast.model.errors import FarcastError
from farcast.runner.protocol.wire import write_all
from farcast.transport.kubernetes.api import Api
from farcast.transport.kubernetes.execution import RESIZE, Execution


def main(kubeconfig: str, context: str, pod_path: str, container: str, terminal: str, script: str) -> int:
    command = ["sh", "-c", f"export TERM=${{TERM:-xterm}}; {script}"]
    try:
        execution = Execution(Api(kubeconfig, context), pod_path, container, command, terminal=bool(terminal))
    except FarcastError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status

    def resize(*_: object) -> None:
        size = os.get_terminal_size(1)
        execution.send(RESIZE, json.dumps({"Width": size.columns, "Height": size.lines}).encode())

    before = termios.tcgetattr(0) if terminal else None
    try:
        if before:
            tty.setraw(0, termios.TCSANOW)  # The default would drop what was typed ahead.
            resize()
            signal.signal(signal.SIGWINCH, resize)
        execution.carry(0, write_all)  # The streams' numbers are those of their descriptors.
    except KeyboardInterrupt:
        return 130
    finally:
        if before:
            termios.tcsetattr(0, termios.TCSADRAIN, before)
    status, problem = execution.outcome
    if status is None:
        print(f"error: {problem}", file=sys.stderr)
    return FarcastError.exit_status if status is None else status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
