"""Stand-ins for Pyxis's options of `srun` and for `enroot`, after their README and manual.

The steps are real ones, in a root of their own. An image is a tar file, and an import copies the lab's only one.
"""

from lab import LAB, containers

_SRUN = """#!/usr/bin/python3 -IS
import json, os, sys
words = sys.argv[1:]
if words == ["--help"]:
    sys.exit(print("      --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH"))
count = next(index for index, word in enumerate(words) if not word.startswith("-"))
own = dict(word.partition("=")[::2] for word in words[:count] if "container" in word.partition("=")[0])
others = [word for word in words[:count] if word.partition("=")[0] not in own]
inside = ["unshare", "--map-root-user", "--mount", sys.argv[0] + "-task", json.dumps(own)] if own else []
os.execv("/usr/bin/srun", ["srun", *others, *inside, *words[count:]])
"""

_TASK = """#!/usr/bin/python3 -IS
import json, os, subprocess, sys
options, command = json.loads(sys.argv[1]), sys.argv[2:]
root = f"/tmp/enroot/pyxis_{os.environ['SLURM_JOB_ID']}_{options['--container-name']}"
if not os.path.isdir(root):
    if "--container-image" not in options:
        sys.exit("pyxis: error: a container with name does not exist, and --container-image is not set")
    os.makedirs(root)
    subprocess.run(["tar", "--no-same-owner", "-xf", options["--container-image"], "-C", root], check=True)
if "--container-save" in options:
    sys.exit(subprocess.call(["tar", "-cf", options["--container-save"], "-C", root, "."]))
for mount in ["/dev:/dev", *options["--container-mounts"].split(",")]:
    source, target = mount.split(":")[:2]
    os.makedirs(root + (target if os.path.isdir(source) else os.path.dirname(target)), exist_ok=True)
    os.path.isdir(source) or open(root + target, "a").close()
    subprocess.run(["mount", "--rbind", source, root + target], check=True)
os.chroot(root)
os.chdir("/")
# As Enroot's hooks do in an image of PyTorch: a step is a world, and a driver comes only on request.
hooked = {"RANK": os.environ["SLURM_PROCID"], "WORLD_SIZE": os.environ["SLURM_NTASKS"]}
if os.environ.get("NVIDIA_VISIBLE_DEVICES", "void") != "void":
    hooked["LAB_DRIVER"] = os.environ.get("NVIDIA_DRIVER_CAPABILITIES", "utility")
os.execvpe(command[0], command, {**hooked, **os.environ, "PATH": "/opt/bin:/bin", "HOME": "/root"})
"""

_ENROOT = f"""#!/bin/sh
case $1 in
  import)
    echo "$(hostname) $5" >> ~/imports
    [ "${{5##*#}}" = plain:1 ] || {{ echo "[ERROR] 404 Not Found" >&2; exit 1; }}
    cp {LAB}/services/registries/root.tar "$3" ;;
  list) ls /tmp/enroot ;;
  remove) rm -rf "/tmp/enroot/$3" ;;
esac
"""


def install(site):
    containers.start_registries()
    for name, script in {"srun": _SRUN, "srun-task": _TASK, "enroot": _ENROOT}.items():
        site.install(name, script)
