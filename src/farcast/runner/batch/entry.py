"""What `start` runs: `entry.py ROOT FOLDER LAUNCHER...` in the batch script, and `... node STEP` on a node."""

import os
import sys

if __name__ == "__main__":
    sys.path.insert(0, os.path.abspath(os.path.join(os.path.dirname(__file__), "..", "..", "..")))
    from farcast.runner.batch.allocation import Allocation
    from farcast.runner.storage.root import Root

    allocation = Allocation(Root(sys.argv[1]), sys.argv[2])
    if sys.argv[3] == "node":
        from farcast.runner.batch.node import join

        join(allocation, sys.argv[4], sys.argv[5:])
    else:
        from farcast.runner.batch.head import Head

        sys.exit(Head(allocation, sys.argv[3:]).run())
