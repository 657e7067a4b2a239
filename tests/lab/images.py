"""Container images made from this machine's own programs, since the lab reaches no registry."""

import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

TOOLS = (
    "bash sh cat chmod cp date dd env grep head hostname id ln ls md5sum mkdir mv printenv ps pwd rm seq setsid sleep "
    "sort stat tail tee test touch true false wc yes df"
)
_OPEN_MPI = ("etc/openmpi", "usr/share/openmpi", "usr/lib/*/openmpi/lib/openmpi3", "usr/lib/*/pmix2")


def image_archive(path, *names, python, entrypoint=None, mpi=False):
    """Writes an archive as `docker save` does."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        fill(tar, python, mpi=mpi)
    config = {
        "architecture": subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip(),
        "os": "linux",
        "config": {"Env": ["PATH=/usr/bin", "HOME=/root"], "Entrypoint": entrypoint},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": names, "Layers": ["layer.tar"]}]
    members = {
        "layer.tar": layer.getvalue(),
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    with tarfile.open(path, "w") as archive:
        for member, data in members.items():
            info = tarfile.TarInfo(member)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def fill(tar, python, *, mpi=False):
    for folder in ("usr", "usr/bin", "usr/lib", "usr/lib64", "root", "etc", "tmp"):
        info = tarfile.TarInfo(folder)
        info.type, info.mode = tarfile.DIRTYPE, 0o1777 if folder == "tmp" else 0o755
        tar.addfile(info)
    for link in ("bin", "lib", "lib64"):
        info = tarfile.TarInfo(link)
        info.type, info.linkname = tarfile.SYMTYPE, f"usr/{link}"
        tar.addfile(info)
    programs = {name: shutil.which(name, path="/usr/bin") for name in [*TOOLS.split(), *["python3"] * python]}
    programs |= {name: f"/usr/bin/{name}" for name in ("mpirun", "orted") if mpi}
    linked = list(programs.values())
    for folder in (path for pattern in _OPEN_MPI if mpi for path in Path("/").glob(pattern)):
        tar.add(folder, str(folder)[1:])
        linked += folder.rglob("mca_*.so")
    if python:
        library = Path("/usr/lib") / Path("/usr/bin/python3").resolve().name
        unwanted = re.compile(r"/(test|config-[^/]*|ensurepip|lib2to3|pydoc_data|distutils|sitecustomize\.py)(/|$)")
        tar.add(library, str(library)[1:], filter=lambda info: None if unwanted.search(info.name) else info)
        linked += library.glob("lib-dynload/*.so")
    # What PyTorch, mounted from outside, expects of an image.
    system = Path(re.search(r"=> (\S+)/libc\.so", subprocess.check_output(["ldd", "/bin/sh"], text=True))[1])
    extras = ("libstdc++.so.6", "libgcc_s.so.1", "libpthread.so.0", "libdl.so.2", "librt.so.1", "libutil.so.1")
    libraries = {*re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout)}
    for found in sorted(libraries | {str(system / name) for name in extras}):
        tar.add(Path(found).resolve(), "usr/" + found.removeprefix("/usr").lstrip("/"))
    for name, found in programs.items():
        tar.add(Path(found).resolve(), f"usr/bin/{name}")
