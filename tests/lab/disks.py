"""A small disk in memory, which can be made full."""

import os
import subprocess

_SIZE = "256m"


class Disk:
    """Mount it before the hosts that are to see it boot."""

    def __init__(self, path, owner=0):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        options = f"size={_SIZE},mode=755,uid={owner},gid={owner}"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", path], check=True)

    def fill(self):
        """Shrinks it to what it holds. As on a real disk, deleting a file makes room again."""
        while True:
            usage = os.statvfs(self.path)
            if self._resize(max(1, usage.f_blocks - usage.f_bfree) * usage.f_bsize):
                return

    def free(self):
        assert self._resize(_SIZE)

    def protect(self):
        """Makes it read-only, and returns whether it could. The kernel refuses while a file is open for writing."""
        return not subprocess.run(["mount", "-o", "remount,ro", self.path], capture_output=True).returncode

    def unprotect(self):
        subprocess.run(["mount", "-o", "remount,rw", self.path], check=True)

    def remove(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def _resize(self, size):
        done = subprocess.run(["mount", "-o", f"remount,size={size}", self.path], capture_output=True, text=True)
        assert os.path.ismount(self.path), done.stderr
        return not done.returncode
