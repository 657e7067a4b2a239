"""The lab's first process. It furnishes the namespaces and runs a command; everything in the lab ends with it."""

import os
import signal
import stat
import subprocess
import sys
import sysconfig
from pathlib import Path

from lab import CHECKOUT, LAB, TOOLS, hosts, index

_QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "RAY_USAGE_STATS_ENABLED": "0", "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
_NOT_STOCK = (
    *("bin/pip*", "bin/python", "bin/python3*-config", "bin/cc", "bin/c++", "bin/gcc*", "bin/g++*"),
    *("bin/*-linux-gnu-gcc*", "include/python3*", "lib/python3*/venv", "lib/python3*/ensurepip"),
    *("lib/python3/dist-packages/*", "local/lib/python3*/dist-packages/*", "local/bin/*"),
)
"""What this machine may have under /usr, and a freshly installed server does not."""


def main():
    folder, mode, *command = sys.argv[1:]
    furnish(Path(folder))
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name == "SSH_AUTH_SOCK"]:
        del os.environ[name]
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "CONDA", "MAMBA"))]:
        del os.environ[name]
    os.environ.update(_QUIET, FARCAST_LAB="1", XDG_RUNTIME_DIR="/run/client", PIP_CONFIG_FILE="/etc/pip.conf")
    index.Index(port=index.PORT)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    if mode == "up":
        names = ", ".join(host.name for host in hosts.start(2))
        os.environ["FARCAST_HOME"] = str(home := LAB / "client")
        home.mkdir(0o700)
        (home / "config.yaml").write_text(f"targets:\n  lab: {{type: ssh, hosts: [{names}]}}\n")
        print(f"The target `lab` has {names}. Try: farcast run examples/ddp --on lab", file=sys.stderr)
    signal.signal(signal.SIGINT, lambda *_: None)
    child = subprocess.Popen(command or ["bash"])
    while (ended := os.wait())[0] != child.pid:  # As the first process, it also has to collect every orphan.
        continue
    os._exit(os.waitstatus_to_exitcode(ended[1]) % 256)


def furnish(folder):
    folder.chmod(0o755)
    run("mount", "-t", "tmpfs", "-o", "mode=755", "lab", "/run")
    for path in (LAB, "/run/sshd", "/run/client", hosts.HOME):
        os.mkdir(path, 0o755)
    bind(folder, LAB)
    (LAB / "signals").mkdir()
    (LAB / "signals").chmod(0o1777)
    (CHECKOUT / ".lab/tools").mkdir(parents=True, exist_ok=True)
    bind(CHECKOUT / ".lab/tools", TOOLS)
    run("hostname", "client")
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "name", hosts.BRIDGE, "address", "02:00:00:00:00:01", "type", "bridge")
    run("ip", "address", "add", f"{hosts.CLIENT_ADDRESS}/16", "dev", hosts.BRIDGE)
    run("ip", "address", "add", f"{hosts.INDEX_ADDRESS}/32", "dev", hosts.BRIDGE)
    run("ip", "link", "set", hosts.BRIDGE, "up")
    _configure(hosts.system_files() | index.site_settings())
    _make_stock_usr(hosts.STOCK, (*_NOT_STOCK, "bin/sudo"))
    _make_stock_usr(hosts.WITH_SUDO, _NOT_STOCK)
    _lend_programs()


def _configure(files):
    """Gives the lab an /etc of its own, with these files in it."""
    for name in ("changes", "work"):
        (LAB / "etc" / name).mkdir(parents=True)
    run(
        "mount",
        "-t",
        "overlay",
        "-o",
        f"lowerdir=/etc,upperdir={LAB}/etc/changes,workdir={LAB}/etc/work",
        "etc",
        "/etc",
    )
    Path("/etc/xdg/pip/pip.conf").unlink(missing_ok=True)
    for path, text in files.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)


def _make_stock_usr(name, patterns):
    hidden = name.with_suffix(".hidden")
    for path in {path for pattern in patterns for path in Path("/usr").glob(pattern)}:
        (whiteout := hidden / path.relative_to("/usr")).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(whiteout, stat.S_IFCHR, 0)
    name.mkdir()
    run("mount", "-t", "overlay", "-o", f"lowerdir={hidden}:/usr", "stock", name)


def _lend_programs():
    """For `hosts.EQUIPPED`: a virtual environment with this one's packages, as a host's user cannot enter this one."""
    bind(sys.base_prefix, LAB / "python")
    bind(sysconfig.get_path("purelib"), LAB / "packages")
    (site := LAB / f"lib/python{sysconfig.get_python_version()}/site-packages").mkdir(parents=True)
    (site / "lab.pth").write_text(f"{LAB}/packages\n")
    (LAB / "bin").mkdir()
    (LAB / "bin/pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    for name in ("python", "python3"):
        (LAB / "bin" / name).symlink_to("/usr/bin/python3")
    for name, module in {"torchrun": "torch.distributed.run", "ray": "ray.scripts.scripts"}.items():
        (LAB / "bin" / name).write_text(
            f"#!{LAB}/bin/python\nimport sys\nfrom {module} import main\nsys.exit(main())\n"
        )
        (LAB / "bin" / name).chmod(0o755)


def bind(source, target):
    os.makedirs(target, exist_ok=True)
    run("mount", "--bind", source, target)


def run(*command):
    subprocess.run(command, check=True)
