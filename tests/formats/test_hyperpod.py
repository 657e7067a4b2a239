import shlex

import pytest

from farcast.model.job import Volume, Workdir
from farcast.model.kubernetes import Preference

BASE = "training_cfg: {entry_script: fit.py}\n"


def arguments(job):
    words = shlex.split(job.run.replace("\\\n", ""))
    return words[words.index("--nproc_per_node") + 1 :]


def test_a_kubernetes_job(desk, sample):
    job = desk.job(sample("hyperpod"))
    assert (job.name, job.nodes, job.resources.gpus.count, job.results_dir) == ("vision", 2, 8, "/data/results")
    assert job.run.startswith('torchrun --nnodes "$FARCAST_NUM_NODES" --node_rank "$FARCAST_NODE_RANK"')
    assert arguments(job) == ["8", "src/fit.py", "--tag", "vision-v2", "--epochs", "3"]
    assert (job.image.name, job.image.pull, job.image.mounts) == ("registry.example.org/fit:2", "missing", ())
    assert (job.kubernetes.kind, job.kubernetes.namespace) == ("PyTorchJob", "research")
    assert (job.labels, job.volumes, job.env["NCCL_DEBUG"]) == (
        {"team": "vision"},
        {"/data": Volume(name="fsx")},
        "WARN",
    )


@pytest.mark.parametrize(("instance", "provider"), [("ml.p5.48xlarge", "efa"), ("g5.2xlarge", None)])
def test_several_nodes_get_hyperpods_network_and_on_slurm_its_engine(desk, instance, provider):
    cluster = f"cluster: {{cluster_type: slurm, instance_type: {instance}}}\ncontainer: fit\n"
    job = desk.job("training_cfg: {entry_script: fit.py, run: {nodes: 2}}\n" + cluster)
    assert (job.env.get("FI_PROVIDER"), job.env["NCCL_SOCKET_IFNAME"]) == (provider, "^lo,docker0,veth_def_agent")
    assert (job.image.prefer, desk.job(BASE + cluster).env) == ("docker", {})


def test_the_rest_of_a_kubernetes_cluster(desk):
    job = desk.job("""
        training_cfg: {entry_script: fit.py}
        cluster:
          cluster_type: k8s
          cluster_config:
            annotations: {a: b}
            service_account_name: runner
            priority_class_name: high
            cleanPodPolicy: None
            label_selector: {required: {zone: [a]}, preferred: {disk: [ssd]}, weights: [30]}
            volumes: [{volumeName: scratch, hostPath: /mnt, mountPath: /scratch}]
            persistent_volume_claims: [{claimName: null, mountPath: null}]
    """)
    kubernetes = job.kubernetes
    assert (kubernetes.annotations, kubernetes.service_account, kubernetes.priority_class) == (
        {"a": "b"},
        "runner",
        "high",
    )
    assert (kubernetes.required_labels, kubernetes.clean_pod_policy) == ({"zone": ("a",)}, "None")
    assert kubernetes.preferred_labels == (Preference(label="disk", values=("ssd",), weight=30),)
    assert job.volumes == {"/scratch": Volume(host_path="/mnt")}


def test_a_slurm_job(desk):
    job = desk.job("""
        training_cfg: {entry_script: null, entry_module: pkg.fit, run: {ntasks_per_node: 4}}
        cluster:
          cluster_type: slurm
          instance_type: c5.xlarge
          cluster_config:
            exclusive: True
            job_name_prefix: team_
            slurm_create_submission_file_only: True
            srun_args: [--mpi pmix]
          container_mounts: [/fsx]
        container: image
        slurm_docker_cfg: {docker_args: [--runtime=nvidia], post_launch_commands: [pip list]}
    """)
    assert (arguments(job), job.resources.gpus) == (["4", "-m", "pkg.fit"], None)
    slurm, image = job.slurm, job.image
    assert (slurm.exclusive, slurm.job_name_prefix, slurm.submit, slurm.srun_args) == (
        True,
        "team_",
        False,
        ("--mpi", "pmix"),
    )
    assert (image.mounts, image.options, image.post_launch) == (("/fsx",), ("--runtime=nvidia",), ("pip list",))


def test_each_unfilled_value_names_its_key_and_override(desk):
    text = "training_cfg:\n  entry_script: ???\ncontainer: ???"
    errors = desk.read(text).errors
    assert [(error.line, error.key) for error in errors] == [(2, "training_cfg.entry_script"), (3, "container")]
    assert all(f"`{error.key}=VALUE`" in error.message for error in errors)
    assert desk.job(text, "+training_cfg.entry_module=m", "container=c").image.name == "c"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("[{--flag: null}, {--lr: 1e-4}, {--size: [1, 2]}]", ["--flag", "--lr", "1e-4", "--size", "1", "2"]),
        ("[{--note: 'a b; $(c)'}]", ["--note", "a b; $(c)"]),
        ("{--b: 007, --a: no}", ["--b", "007", "--a", "no"]),
    ],
)
def test_arguments_keep_their_order_and_text(desk, given, words):
    assert arguments(desk.job(f"training_cfg: {{entry_script: fit.py, script_args: {given}}}"))[2:] == words


def test_hydras_override_grammar(desk):
    overrides = ["+env_vars.B='a b'", "~env_vars.A", "container=c", "container_mounts=[/a,/b]"]
    job = desk.job(BASE + "env_vars: {A: 1}", *overrides, "++training_cfg.script_args=[{--n:2}]")
    assert (job.env, job.image.mounts, arguments(job)[2:]) == ({"B": "a b"}, ("/a", "/b"), ["--n", "2"])


def test_defaults_compose_files_and_an_override_picks_one(desk):
    desk.write("cluster/small.yaml", "cluster_type: slurm\ninstance_type: g5.xlarge")
    desk.write("cluster/large.yaml", "cluster_type: k8s\ninstance_type: p5.48xlarge\ncluster_config: {namespace: [a]}")
    text = "defaults: [{cluster: small}, _self_]\n" + BASE
    assert desk.job(text).resources.instance_types == ("g5.xlarge",)
    assert "in large.yaml, line 3" in desk.error(text, "cluster=large").message


def test_interpolations(desk, monkeypatch):
    monkeypatch.setenv("SET", "yes")
    monkeypatch.delenv("UNSET", raising=False)
    job = desk.job(BASE + "env_vars:\n  A: ${oc.env:SET}\n  B: ${oc.env:UNSET,007}\n  C: ${.A}-${.B}\n  D: \\${HOME}")
    assert job.env == {"A": "yes", "B": "007", "C": "yes-007", "D": "${HOME}"}
    assert "no key `nothing`" in desk.error(BASE + "container: ${nothing}").message


def test_the_git_token_becomes_a_secret(desk):
    reading = desk.read("""
        git: {repo_url_or_path: "https://example.org/a.git", branch: main, commit: abc123, token: hunter22}
        training_cfg:
          entry_script: fit.py
          script_args: [{--token: "${git.token}"}]
        env_vars: {COPY: "${git.token}"}
    """)
    (job,) = reading.jobs
    assert job.workdir == Workdir(git="https://example.org/a.git", ref="abc123", token="GIT_TOKEN")
    assert (job.secrets, reading.secret_values) == (("GIT_TOKEN",), {"GIT_TOKEN": "hunter22"})
    assert "hunter22" not in repr((job, reading.warnings))


def test_a_local_script_brings_its_folder(desk):
    text = BASE + "container: c"
    assert desk.job(text).workdir is None
    desk.write("fit.py", "")
    assert desk.job(text, name="conf/job.yaml").workdir == Workdir(path=str(desk.folder))


def test_a_recipe_is_refused_by_name(desk):
    assert "HyperPod recipe" in desk.error("defaults: [{recipes: training/llama}]\nbase_results_dir: a").message
