"""Batch scripts and the presets for supercomputers. Nothing here connects to anything."""

import subprocess

import pytest

from lab import CHECKOUT

CORPUS = CHECKOUT.parent / "shared/corpus"


@pytest.fixture
def render(farcast):
    farcast.env["PATH"] = "/nowhere"
    for kind in ("slurm", "pbs"):
        farcast.add_target(kind, type=kind, host="login.invalid")
    return lambda *arguments, status=0: farcast("render", *arguments, status=status)


def header(done):
    return [line.split(None, 1)[1] for line in done.stdout.splitlines() if line.startswith(("#SBATCH", "#PBS"))]


def test_a_slurm_script_reads_like_one_written_by_hand(farcast, render):
    section = {"qos": "high", "reservation": "night", "exclusive": True, "modules": ["cuda/12"]}
    resources = {"gpus": "H100:8", "cpus": 16, "memory": "64GB"}
    farcast.job_file(name="tune", nodes=2, timeout="90m", resources=resources, slurm=section, run="torchrun train.py")
    assert render("--on", "slurm").stdout == (
        "#!/bin/bash -l\n#SBATCH --job-name=tune\n#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=1\n"
        "#SBATCH --cpus-per-task=16\n#SBATCH --mem=64G\n#SBATCH --gres=gpu:h100:8\n#SBATCH --time=01:30:00\n"
        "#SBATCH --qos=high\n#SBATCH --reservation=night\n#SBATCH --exclusive\n#SBATCH --no-requeue\n"
        '#SBATCH --output=batch.log\n#SBATCH --open-mode=append\n\nfarcast_start="$SLURM_SUBMIT_DIR/start"\n\n'
        "module load cuda/12 || exit\n\n# Runs the job, and reaches further nodes with this command.\n"
        'exec "$farcast_start" srun --ntasks-per-node=1 --overlap --cpu-bind=none --kill-on-bad-exit=0 --export=ALL\n\n'
        "# run:\n#   | torchrun train.py\n"
    )


@pytest.mark.parametrize("kind", ["slurm", "pbs"])
def test_text_stays_text(farcast, render, tmp_path, kind):
    odd = "a\"; touch added; ' $(touch added) --mail-user=x"
    script = "true\n#SBATCH --mail-user=x\r#PBS -M x\ntouch added"
    section = {"modules": [odd]} | ({"job_name_prefix": odd, "srun_args": [odd]} if kind == "slurm" else {})
    farcast.job_file(name=odd, env={"A": script}, setup=script, run=script, **{kind: section})
    done = render("--on", kind)
    assert [line for line in header(done) if "mail" in line and len(line.split()) > 1 + (kind == "pbs")] == []
    (tmp_path / "start").write_text("#!/bin/sh\n")
    (tmp_path / "start").chmod(0o755)
    env = {"SLURM_SUBMIT_DIR": str(tmp_path), "PBS_O_WORKDIR": str(tmp_path), "PATH": "/usr/bin:/bin"}
    shell = 'module() { echo "$2"; }\n' + done.stdout
    assert subprocess.check_output(["bash", "-c", shell], cwd=tmp_path, env=env, text=True) == odd + "\n"
    assert not (tmp_path / "added").exists()


@pytest.mark.parametrize(
    ("kind", "section", "words"),
    [
        ("slurm", {"account": 'a" --mail-user=x'}, "`slurm.account`"),
        ("slurm", {"partition": "a\n#SBATCH --mail-user=x"}, "slurm.partition"),
        ("slurm", {"qos": "a\n"}, "slurm.qos"),
        ("slurm", {"directives": ["--hold\ntouch x"]}, "slurm.directives"),
        ("slurm", {"directives": ["--array=1-9"]}, "makes an array"),
        ("slurm", {"directives": ["--comment='open"]}, "Write options on one line"),
        ("pbs", {"select": "a=b,walltime=9"}, "`pbs.select`"),
        ("pbs", {"select": "2:ncpus=4"}, "`nodes` gives the count"),
        ("pbs", {"queue": "a -M x"}, "`pbs.queue`"),
    ],
)
def test_a_value_that_could_be_misread_is_refused(farcast, render, kind, section, words):
    farcast.job_file(run="true", **{kind: section})
    assert words in render("--on", kind, status=2).stderr


def test_directives_replace_farcasts_own_lines(farcast, render):
    given = ["-t 10", "--mem-per-gpu=8G", "--gpus-per-task=1", "-N 3"]
    farcast.job_file(timeout="1h", resources={"gpus": 1, "memory": 4}, slurm={"directives": given}, run="true")
    lines = header(render("--on", "slurm"))
    assert lines[-4:] == given
    assert [line for line in lines if line.startswith(("--time", "--mem=", "--gres", "--nodes"))] == []


@pytest.mark.parametrize(("name", "shown"), [("Zoë's run", "Zoe_s_run"), ("学習", "farcast"), ("7b", "job-7b")])
def test_any_name_becomes_one_that_a_queue_takes(render, name, shown):
    assert f"-N {shown}" in header(render("--on", "pbs", f"name={name}", "--", "true"))


def test_a_total_of_gpus_is_spread_over_nodes(render):
    assert {"--nodes=2", "--gres=gpu:8"} <= {*header(render("--on", "slurm", "resources.gpus.total=16", "--", "true"))}


def test_a_target_without_a_scheduler_has_nothing_to_render(render):
    assert "has no scheduler" in render("--on", "local", "--", "true", status=2).stderr


@pytest.mark.parametrize(
    ("site", "section", "expected"),
    [
        ("polaris", "pbs", {"-l select=1:system=polaris", "-l filesystems=home:eagle", "-q debug", "-A abc1"}),
        ("frontier", "slurm", {"--partition=batch", "--time=01:00:00", "--account=abc1"}),
        ("perlmutter", "slurm", {"--constraint=gpu", "--qos=regular", "--gpus-per-node=4", "--account=abc1"}),
    ],
)
def test_a_site_needs_only_an_account(farcast, render, site, section, expected):
    farcast.write("job.yaml", f"user: me\nresources: {{cloud: {site}}}\nworking_dir: .\nrun: hostname\n")
    assert f"Add `{section}.account=PROJECT`" in render("job.yaml", status=2).stderr
    assert expected <= {*header(render("job.yaml", f"{section}.account=abc1"))}
    refusal = render("--on", site, f"{section}.account=abc1", "resources.gpus=H100", "--", "true", status=2)
    assert f"a node of {site} has" in refusal.stderr


@pytest.mark.parametrize(
    ("overrides", "status", "words"),
    [
        (["nodes=3", "timeout=1m"], 0, "walltime=00:05:00\n#PBS -l filesystems=home:eagle\n#PBS -q debug-scaling"),
        (["nodes=30", "timeout=6h"], 0, "-q prod"),
        (["timeout=2h"], 0, "-q capacity"),
        (["pbs.queue=R123", "nodes=500"], 0, "-q R123"),
        (["pbs.queue=debug", "nodes=3"], 2, "debug takes 1 to 2 nodes for 5m to 1h. Set `pbs.queue=debug-scaling`"),
        (["nodes=20", "timeout=4h"], 2, "Polaris would refuse 20 nodes for 4h00m"),
    ],
)
def test_polaris_queues_are_chosen_and_checked(render, overrides, status, words):
    done = render("--on", "polaris", "pbs.account=abc1", *overrides, "--", "true", status=status)
    assert words in done.stdout + done.stderr


@pytest.mark.skipif(not CORPUS.exists(), reason="needs the corpus")
def test_every_supercomputer_file_of_the_corpus_renders(farcast, render, monkeypatch):
    import farcast as package

    monkeypatch.chdir(farcast.project)
    monkeypatch.setenv("HOME", str(farcast.project))
    farcast.write(".netrc")
    files = [path for word in ("polaris", "perlmutter", "slurm") for path in CORPUS.glob(f"oumi/*{word}_job.yaml")]
    assert len(files) > 10
    with package.Client(farcast.home) as client:
        for path in files:
            script = client.render(path, ["slurm.account=abc1"] * ("perlmutter" in path.name))
            lifted = [line.strip() for line in path.read_text().splitlines() if line.startswith(("  #PBS", "  #SB"))]
            assert {line for line in lifted if line[5:7] not in ("-o", "-e")} <= {*script.splitlines()}


def test_another_generic_resource_joins_the_gpus_in_one_list(render):
    lines = header(render("--on", "slurm", "resources.gpus=2", "slurm.directives=--gres=lscratch:100", "--", "true"))
    assert [line for line in lines if "gres" in line][-1] == "--gres=gpu:2,lscratch:100"


def test_pbs_warns_of_gpus_without_cpus(render):
    assert "only one, which may starve its GPUs" in render("--on", "pbs", "resources.gpus=2", "--", "true").stderr


@pytest.mark.parametrize(
    ("site", "override", "status", "words"),
    [
        ("perlmutter", "resources.gpus=A100-80GB:4", 0, "--constraint=gpu&hbm80g\n"),
        ("perlmutter", "image=ubuntu", 2, "`podman-hpc` or Shifter"),
        ("frontier", "nodes=2", 0, 'NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME:-hsn0}"\nexport MIOPEN_USER_DB_PATH='),
        ("polaris", "image=ubuntu", 0, "#PBS -l singularity_fakeroot=true\n"),
        ("polaris", "image=ubuntu", 0, "module load spack-pe-base\nmodule load apptainer\n"),
        ("polaris", "nodes=2", 0, 'no_proxy="localhost,127.0.0.1,admin,.alcf.anl.gov"'),
    ],
)
def test_a_preset_follows_its_sites_guide(render, site, override, status, words):
    account = f"{'pbs' if site == 'polaris' else 'slurm'}.account=abc1"
    done = render("--on", site, account, override, "--", "true", status=status)
    assert words in done.stdout + done.stderr
