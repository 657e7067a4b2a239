"""Container engines on lab hosts, and two registries with images made of busybox and bash. They have no Python."""

import shutil
import subprocess
import tarfile
from pathlib import Path

from lab import LAB, TOOLS, images
from lab.hosts import CLIENT_ADDRESS, HOME, UID, USER
from lab.services import first_to_need, serve

REGISTRY, PRIVATE_REGISTRY = f"{CLIENT_ADDRESS}:5000", f"{CLIENT_ADDRESS}:5001"
LOGIN = ("puller", "s3cret-of-the-registry")
IMAGE = f"{REGISTRY}/plain:1"
APP_IMAGE = f"{REGISTRY}/app:1"
"""Starts in /app, which has `hello.sh`, as the user `app`."""
BASHLESS_IMAGE = f"{REGISTRY}/bashless:1"
PRIVATE_IMAGE = f"{PRIVATE_REGISTRY}/private:1"
APPTAINER = TOOLS / "containers/bin/apptainer"

_FOLDER = LAB / "services/registries"
_SETTINGS = {
    "policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
    "registries.conf": "".join(
        f'[[registry]]\nlocation = "{name}"\ninsecure = true\n' for name in (REGISTRY, PRIVATE_REGISTRY)
    ),
    "containers.conf": '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\ndefault_sysctls = []\n'
    '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'
    'lock_type = "file"\n',
    "storage.conf": f'[storage]\ndriver = "vfs"\nrunroot = "/tmp/podman-run"\ngraphroot = "{HOME}/.podman-of-root"\n',
    "subids": f"{USER}:200000:65536\n",
}
_SOCKET = "/tmp/docker.sock"

FUSE = """
    mount -t tmpfs -o dev,mode=755 devices /mnt; mknod -m 666 /mnt/fuse c 10 229; mount --bind /mnt/fuse /dev/fuse
    mount --make-rshared /
"""
"""For a host's `prepare`: the FUSE device and shared mounts, as distributions have them."""

_PODMAN = f"""
    mount --bind {_FOLDER}/etc /etc/containers
    mount --bind {_FOLDER}/etc/subids /etc/subuid; mount --bind {_FOLDER}/etc/subids /etc/subgid
    mount -t tmpfs lab /var/lib; mount -t tmpfs lab /dev/shm
"""
_DOCKER_SERVICE = f"""
    podman --tmpdir /tmp/libpod system service --time 0 unix://{_SOCKET} &
    until [ -S {_SOCKET} ]; do sleep 0.05; done; chown {UID} {_SOCKET}
"""


def prepare(engine):
    """The boot script of a host that has this engine, and no other that works.

    No Docker engine runs in the lab. `docker` is the real client, talking to the Docker API of a Podman run by root.
    """
    start_registries()
    hide_podman = "mount --bind /dev/null /usr/bin/podman"
    return {
        "podman": FUSE + _PODMAN,
        "docker": FUSE + _PODMAN + _DOCKER_SERVICE,
        "apptainer": FUSE + hide_podman,
        "none": hide_podman,
    }[engine]


def equip(host, engine):
    if engine == "docker":
        # This Podman cannot read the request that a current client makes for `commit`.
        commit = f'[ "$1" = commit ] && exec podman --url unix://{_SOCKET} "$@"'
        client = f'DOCKER_HOST=unix://{_SOCKET} exec {_docker_client()} "$@"'
        host.install("docker", f"#!/bin/sh\n{commit}\n{client}\n")
    if engine == "apptainer":
        variables = f"APPTAINER_NO_HTTPS=1 PATH=$PATH:{APPTAINER.parent}"
        host.install("apptainer", f'#!/bin/sh\n{variables} exec {APPTAINER} "$@"\n')
    return host


def _docker_client():
    """Returns a path that stock hosts see too."""
    with first_to_need("docker-client") as folder:
        if folder:
            shutil.copy(shutil.which("docker"), folder / "docker")
    return LAB / "services/docker-client/docker"


def start_registries():
    with first_to_need("registries") as folder:
        if folder is None:
            return
        (folder / "etc").mkdir()
        for name, text in _SETTINGS.items():
            (folder / "etc" / name).write_text(text)
        subprocess.run(["htpasswd", "-Bbc", folder / "users", *LOGIN], check=True, capture_output=True)
        for address, more in ((REGISTRY, ""), (PRIVATE_REGISTRY, "auth: {htpasswd: {realm: lab, path: users}}\n")):
            port = int(address.rpartition(":")[2])
            storage = f"storage: {{filesystem: {{rootdirectory: {folder}/{port}}}}}"
            (folder / f"{port}.yml").write_text(f"version: 0.1\n{storage}\nhttp: {{addr: '{address}'}}\n{more}")
            serve(folder, ["docker-registry", "serve", f"{port}.yml"], port)
        _write_root(folder / "root.tar")
        push(IMAGE, "ENV FROM_IMAGE=yes")
        push(APP_IMAGE, "WORKDIR /app", "USER app")
        push(BASHLESS_IMAGE, "ENV PATH=/bin")
        push(PRIVATE_IMAGE)


def python_image(*, mpi=False):
    """Returns the name of an image with the distribution's `python3`, and no pip. It may have Open MPI too."""
    name = "mpi" if mpi else "python"
    with first_to_need(f"{name}-image") as folder:
        if folder:
            with tarfile.open(folder / "root.tar", "w") as tar:
                images.fill(tar, python=True, mpi=mpi)
            push(f"{REGISTRY}/{name}:1", "ENV PATH=/usr/bin", root=folder / "root.tar")
    return f"{REGISTRY}/{name}:1"


def push(name, *changes, root=_FOLDER / "root.tar"):
    """Makes an image with these Dockerfile lines."""
    places = [f"--{option}={_FOLDER}/podman-{option}" for option in ("root", "runroot", "tmpdir")]
    podman = ["podman", *places, "--storage-driver=vfs"]
    env = {"PATH": "/usr/sbin:/usr/bin", "CONTAINERS_CONF": f"{_FOLDER}/etc/containers.conf"}
    lines = [f"--change={line}" for line in ("ENV PATH=/opt/bin:/bin", 'ENTRYPOINT ["/bin/false"]', *changes)]
    login = [f"--creds={':'.join(LOGIN)}"] * name.startswith(PRIVATE_REGISTRY)
    for command in (["import", *lines, root, name], ["push", "--tls-verify=false", *login, name]):
        done = subprocess.run([*podman, *command], env=env, capture_output=True, text=True)
        assert not done.returncode, done.stderr


def _write_root(archive):
    root = archive.with_suffix("")
    for name in ("bin", "etc", "tmp", "root", "app", "home/app", "opt/bin"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    shutil.chown(root / "home/app", 1000, 1000)
    shutil.copy("/bin/busybox", root / "bin")
    shutil.copy("/bin/bash-static", root / "opt/bin/bash")
    for name in set(subprocess.check_output(["busybox", "--list"], text=True).split()) - {"busybox"}:
        Path(root, "bin", name).symlink_to("busybox")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\napp:x:1000:\n")
    (root / "app/hello.sh").write_text("echo hello from the image\n")
    with tarfile.open(archive, "w") as tar:
        tar.add(root, ".")
