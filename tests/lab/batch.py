"""What the lab's batch systems share: a login node and compute nodes with one home folder."""

import shutil
import sysconfig
import uuid

from lab import CHECKOUT, LAB, hosts

_PROFILE = """
PATH={bin}:{path}
module() {{
  [ "$2" != missing ] || {{ echo "No module $2" >&2; return 1; }}
  export LOADED="$LOADED $2"
  [ ! -f "{modules}/$2" ] || . "{modules}/$2"
}}
[ -z "${{BASH_VERSION-}}" ] || export -f module
"""


class Site:
    """Its users reach `login` over SSH, and only that reaches the package index.

    A login shell has a `module` that lists what it loads in $LOADED, and sources the file of that name in `modules`.
    """

    def __init__(self, nodes, prepare=""):
        self.folder = LAB / "sites" / uuid.uuid4().hex[:8]
        self.bin = self.folder / "bin"
        """First on the PATH of every node."""
        self.modules = self.folder / "modules"
        for folder in (self.bin, self.modules, self.folder / "profile.d"):
            folder.mkdir(parents=True)
        profile = _PROFILE.format(bin=self.bin, path=hosts.PATH, modules=self.modules)
        (self.folder / "profile.d/site.sh").write_text(profile)
        self.home = self.folder / "home"
        prepare = prepare.replace("{folder}", str(self.folder))
        prepare = f"mount --bind {self.folder}/profile.d /etc/profile.d\n{prepare}"
        options = {"home": self.home, "path": f"{self.bin}:{hosts.PATH}"}
        self.login = hosts.Host(prepare=prepare, **options)
        self.nodes = [hosts.Host(prepare=f"{hosts.NO_INDEX}\n{prepare}", **options) for _ in range(nodes)]

    def install(self, name, script):
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def run(self, script, **options):
        """On the login node."""
        return self.login.run(f"PATH={self.bin}:$PATH; {script}", **options)

    def python_command(self):
        """This environment's, with Farcast, for a user of the login node, who may not be able to enter the checkout."""
        if not (self.folder / "src").exists():
            shutil.copytree(CHECKOUT / "src", self.folder / "src")
        python = f"{LAB}/python/bin/python{sysconfig.get_python_version()}"
        return f"LD_LIBRARY_PATH={LAB}/python/lib PYTHONPATH={self.folder}/src:{LAB}/packages {python}"

    def add_target(self, farcast, kind, **settings):
        """The target `hpc`, with a folder of the test's own."""
        general = {"host": self.login.name, "root": f"~/farcast-{uuid.uuid4().hex[:8]}"}
        return farcast.add_target("hpc", type=kind, **general | settings)

    def stop(self):
        for host in (self.login, *self.nodes):
            host.shut_down()
