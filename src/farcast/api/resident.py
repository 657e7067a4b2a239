"""Lets a script on a node go from one trial of its sweep to the next without ending.

It travels beside the script, and so needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator


def each_trial() -> Iterator[int]:
    """Yields each trial's number, with its variables set. To ask for the next says that this one has succeeded."""
    number, outputs = os.environ["FARCAST_TRIAL"], os.path.dirname(os.environ["FARCAST_OUTPUT_DIR"])
    channel = os.environ.get("FARCAST_NEXT_TRIAL")
    while number:
        own = os.path.join(outputs, number)
        os.environ.update(FARCAST_TRIAL=number, FARCAST_OUTPUT_DIR=own, FARCAST_METRICS=f"{own}/metrics.json")
        yield int(number)
        if not channel:
            return
        sys.stdout.flush()
        with open(f"{channel}/done", "w") as done:
            done.write("\n")
        with open(f"{channel}/next") as answer:
            number = answer.readline().strip()
