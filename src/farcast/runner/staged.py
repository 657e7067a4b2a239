"""`python -I -S staged.py ROOT FOLDER` runs a staged job in the foreground, as a Ray job needs."""

import os
import sys

if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    from farcast.runner.job.starting import run_staged
    from farcast.runner.protocol.outcomes import exit_status
    from farcast.runner.storage.root import Root

    folder = Root(sys.argv[1]).job(sys.argv[2])
    run_staged(folder)
    ending = folder.ending()
    sys.exit(exit_status(ending) if ending else 0)
