"""Real services on one machine. `scripts/lab` enters the namespaces; tests start the hosts that they need."""

import os
from pathlib import Path

LAB = Path("/run/lab")
"""The lab's own files. Every host sees them."""
TOOLS = LAB / "tools"
"""One folder per list in `packages/`, apart from Debian's."""
CHECKOUT = Path(__file__).resolve().parents[2]


def is_inside():
    return os.environ.get("FARCAST_LAB") == "1"
