"""Environments on top of what a machine, an image or a site already has."""

import pytest

from lab import containers, hosts

VERSION = "python -c 'import tiny; print(tiny.VERSION)'"


def unpacked(name, version, folder):
    """Shell text that installs a package as a site's administrator might have."""
    info = f"{folder}/{name}-{version}.dist-info"
    return (
        f"mkdir -p {folder}/{name} {info}; echo 'VERSION = \"{version}\"' > {folder}/{name}/__init__.py; "
        f"printf 'Metadata-Version: 2.1\\nName: {name}\\nVersion: {version}\\n' > {info}/METADATA; touch {info}/RECORD"
    )


def test_the_packages_of_a_loaded_module_stay_usable_and_satisfy_requirements(farcast, slurm, index, word):
    slurm.login.run(unpacked("base", "7.0", word))
    (slurm.modules / word).write_text(f"export PYTHONPATH={hosts.HOME}/{word}\n")
    script = "python -c 'import tiny, base; print(tiny.VERSION, base.VERSION)'"
    farcast.job_file(dependencies=["tiny"], slurm={"modules": [word]}, env=index.variables, run=script)
    assert farcast("run", "--on", "hpc").stdout == "1.0 7.0\n"
    assert (index.count("base"), farcast.status()["versions"]["inherited"]["base"]) == (0, "7.0")


def test_the_packages_of_an_active_environment_stay_usable(farcast, new_host, index):
    host = new_host(path=f"{hosts.HOME}/active/bin:/usr/bin:/bin")
    library = host.run("basename $(realpath /usr/bin/python3)").strip()
    host.run("mkdir -p active/bin; ln -s /usr/bin/python3 active/bin; echo 'home = /usr/bin' > active/pyvenv.cfg")
    host.run(unpacked("base", "7.0", f"active/lib/{library}/site-packages"))
    before = host.run("find active -not -path '*pycache*' | sort")
    script = "python -c 'import tiny, base; print(tiny.VERSION, base.VERSION)'"
    farcast.write("sky.yaml", f"num_nodes: 1\nenvs: {index.variables}\nsetup: pip install -q tiny\nrun: {script}\n")
    assert farcast("run", "--on", f"ssh://{host.name}").stdout == "1.0 7.0\n"
    assert host.run("find active -not -path '*pycache*' | sort") == before


@pytest.mark.parametrize("engine", ["podman", "docker", "apptainer"])
def test_in_a_container(farcast, use_engine, index, engine):
    use_engine(engine)
    job = {"image": containers.python_image(), "dependencies": ["tiny"], "env": index.variables}
    farcast.job_file(**job, setup="pip install -q other", run="python -c 'import tiny, other; print(tiny.VERSION)'")
    assert farcast("run", "--on", "box").stdout == "1.0\n"
    assert "Building" not in farcast("run", "--on", "box").stderr
    farcast("gc", "--older-than", "0s", "--yes")
    assert "environment" not in farcast("doctor", "box").stdout


def test_an_image_that_cannot_run_a_python_says_so(farcast, use_engine, channel):
    use_engine("podman")
    farcast.job_file(image=containers.IMAGE, python="3.12", run="python -V")
    assert "the image lacks the C library that it needs" in farcast("run", "--on", "box", status=125).stderr


def test_in_pods_with_no_route(farcast, kube, new_index):
    (index := new_index(address=hosts.CLIENT_ADDRESS)).add("tiny", "1.0")
    kube.target(internet=False)
    farcast.job_file(dependencies=["tiny"], env=index.variables, run=VERSION)
    done = farcast("run", "--on", "kube")
    assert (done.stdout, "has to stay until the pods run" in done.stderr) == ("1.0\n", True)


@pytest.mark.thorough
def test_rays_workers_on_stock_hosts_get_ray_and_the_dependencies(farcast, ssh_target, index):
    farcast.write(
        "main.py",
        "import ray, socket\n@ray.remote(resources={'far': 1})\ndef there():\n"
        "    import tiny\n    return tiny.VERSION, socket.gethostname()\n"
        "version, host = ray.get(there.remote())\nprint('ran', version, host != socket.gethostname())\n",
    )
    ray = {"workers": [{"min_workers": 1, "provides": {"far": 1}}]}
    env = index.variables | {"RAY_USAGE_STATS_ENABLED": "0"}
    farcast.job_file(dependencies=["tiny"], env=env, nodes=2, ray=ray, run="python main.py")
    assert "ran 1.0 True" in farcast("run", "--on", ssh_target).stdout


@pytest.mark.parametrize("site", ["polaris", "frontier"])
def test_a_job_for_one_of_oumis_sites_gets_the_environment_that_oumi_prepares(farcast, pbs, index, channel, site):
    index.add("huggingface_hub", "1.0")
    index.add("hf_transfer", "1.0")
    farcast.write(
        "pyproject.toml",
        '[build-system]\nrequires = ["setuptools"]\n[project]\nname = "oumi"\nversion = "1"\n'
        '[project.optional-dependencies]\ngpu = ["tiny"]\n[project.scripts]\noumi = "oumi:main"\n'
        '[tool.setuptools]\npy-modules = ["oumi"]\n',
    )
    farcast.write("oumi.py", "import sys, tiny\ndef main(): print('trained with', tiny.VERSION, sys.version[:4])\n")
    activate = {"polaris": "conda activate /home/$USER/miniconda3/envs/oumi", "frontier": 'source activate "/x/oumi"'}
    farcast.write(f"scripts/{site}_init.sh", f"set -e\nmodule load conda\n{activate[site]}\necho initialised\n")
    farcast.write(
        "job.yaml",
        f"name: sft\nuser: me\nresources: {{cloud: {site}}}\nworking_dir: .\nenvs: {index.variables}\n"
        f"run: |\n  source ${{FARCAST_WORKSPACE}}/scripts/{site}_init.sh\n  oumi train\n",
    )
    done = farcast("run", "job.yaml", "--format", "oumi", "--on", "hpc")
    assert done.stdout == f"initialised\ntrained with 1.0 {'3.11' if site == 'polaris' else '3.10'}\n"


def test_a_skypilot_script_that_sources_bashrc_gets_what_is_in_it_and_can_be_stopped(farcast, new_host):
    host = new_host()
    host.write(".bashrc", "case $- in *i*) ;; *) return;; esac\n")
    setup = "echo 'export TOOL=there' >> ~/.bashrc; source ~/.bashrc; echo $TOOL"
    farcast.write("sky.yaml", f"num_nodes: 1\nsetup: {setup}\nrun: sleep 0 & echo $TOOL; sleep ${{WAIT-0}}; exit 3\n")
    done = farcast("run", "--on", f"ssh://{host.name}", status=3)
    assert done.stdout == "there\nthere\n"
    assert not {"exit", "bash:", "[1]"} & {line.split()[0] for line in done.stderr.splitlines()}
    job = farcast.submit("--on", f"ssh://{host.name}", "envs.WAIT=1000")
    farcast.await_log(job, "there")
    farcast("cancel", job)
    assert (farcast.status()["state"], host.run("ls -a | grep history || :")) == ("cancelled", "")


def test_on_a_rented_machine_setup_runs_as_root_and_root_owned_paths_work(farcast, new_cloud):
    new_cloud("gcp")
    farcast.write("data/rows", "rows\n")
    farcast.job_file(
        inputs={"/mnt/data": "data"},
        outputs={"/mnt/made/model": "results"},
        setup="id -u > made-by; echo tool > /var/opt/tool",
        setup_as_root=True,
        run="cat made-by /var/opt/tool /mnt/data/rows; echo more >> made-by; id -u > /mnt/made/model/by",
    )
    assert farcast("run", "--on", "gcp", "--yes").stdout == "0\ntool\nrows\n"
    assert (farcast.project / "results/by").read_text() == f"{hosts.UID}\n"


def test_a_rented_machines_python_is_found_on_a_path_that_the_logins_files_replace(farcast, new_cloud):
    """Debian's /etc/profile sets PATH anew."""
    new_cloud("gcp")
    farcast.job_file(
        env={"PATH": hosts.EQUIPPED}, dependencies=[], run="python -c 'import msgspec; print(msgspec.__name__)'"
    )
    assert farcast("run", "--on", "gcp", "--yes").stdout == "msgspec\n"


def test_on_a_machine_of_the_users_setup_never_runs_as_root(farcast, new_host):
    (host := new_host()).install("sudo", "#!/bin/sh\necho sudo was called\n")
    farcast.job_file(setup="id -u", setup_as_root=True, run="true")
    done = farcast("run", "--on", f"ssh://{host.name}")
    assert (done.stdout, "`setup_as_root` has no effect" in done.stderr) == (f"{hosts.UID}\n", True)
