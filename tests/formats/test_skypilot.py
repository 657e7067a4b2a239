import pytest

from farcast.model.job import Input, Retry, Volume, Workdir
from farcast.model.resources import Gpus, choices

BASE = "num_nodes: 1\nrun: x\n"


def test_a_task(desk, sample):
    job = desk.job(sample("skypilot"))
    resources = job.resources
    assert (job.name, job.nodes, job.shell, job.ports) == ("distil", 2, ("bash",), ("8080", "9000-9002"))
    assert (resources.clouds, resources.regions) == (("aws",), ("us-east-1",))
    assert (resources.gpus, resources.cpus, resources.memory, resources.disk) == (
        Gpus(names=("L40S",), count=4),
        8,
        32,
        256,
    )
    assert (job.env, job.secrets) == ({"BUCKET": "lab-data"}, ("WANDB_API_KEY",))
    assert job.inputs == {"/corpus": Input(source="s3://lab-data/text")}
    assert job.workdir == Workdir(path=str(desk.folder), include_git=True)


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        ("a100", Gpus(names=("A100",), count=1)),
        ("{V100: 2}", Gpus(names=("V100",), count=2)),
        ("{L4:2, T4:2}", Gpus(names=("L4", "T4"), count=2)),
        ("T4:0.5", Gpus(names=("T4",), count=1)),
        ("80GB+:2", Gpus(vram=80, count=2)),
        ("tpu-v2-8", Gpus(names=("tpu-v2-8",), count=1)),
    ],
)
def test_accelerators(desk, text, gpus):
    resources = desk.job(BASE + f"resources:\n  accelerators: {text}").resources
    assert (resources.gpus, resources.any_of) == (gpus, ())


def test_a_list_of_accelerators_is_tried_in_order(desk):
    resources = desk.job(BASE + "resources: {accelerators: ['H100:1', 'A100:2']}").resources
    assert resources.ordered
    assert [(choice.gpus.names, choice.gpus.count) for choice in resources.any_of] == [(("H100",), 1), (("A100",), 2)]


def test_choices_share_the_outer_keys(desk):
    resources = desk.job(
        BASE + "resources: {cpus: 4, any_of: [{infra: aws/us-east-1}, {cloud: GCP, cpus: 8}]}"
    ).resources
    assert [(choice.clouds, choice.cpus) for choice in resources.any_of] == [(("aws",), 4), (("gcp",), 8)]
    assert (resources.clouds, resources.cpus, resources.ordered) == (("aws", "gcp"), 4, False)


def test_spot_or_on_demand(desk):
    resources = desk.job(BASE + "resources: {any_of: [{use_spot: true}, {use_spot: false}]}").resources
    assert (resources.spot, resources.spot_fallback, resources.any_of) == (True, True, ())


def test_spot_in_one_choice_does_not_reach_the_others(desk):
    job = desk.job(BASE + "resources: {any_of: [{accelerators: H100, use_spot: true}, {accelerators: A100}]}")
    assert [(one.spot, one.spot_fallback) for one in choices(job.resources)] == [(True, False), (False, False)]


def test_an_sbatch_option_may_be_zero(desk):
    job = desk.job(BASE + "config: {slurm: {sbatch_options: {mem: 0, exclusive: true, requeue: false, qos: null}}}")
    assert job.slurm.directives == ("--mem=0", "--exclusive")


def test_infra(desk):
    def job(infra):
        return desk.job(BASE + f"resources: {{infra: '{infra}'}}")

    assert (job("aws/*/us-east-1a").resources.regions, job("aws/*/us-east-1a").resources.zones) == ((), ("us-east-1a",))
    assert (job("k8s/a/b").resources.clouds, job("k8s/a/b").kubernetes.context) == (("kubernetes",), "a/b")
    assert job("ssh/lab").target == "lab"
    assert (job("slurm/hpc/gpu").target, job("slurm/hpc/gpu").slurm.partition) == ("hpc", "gpu")


def test_policies(desk):
    job = desk.job(
        BASE + "resources: {autostop: {idle_minutes: 10, down: true}, job_recovery: {max_restarts_on_errors: 2}}"
    )
    assert (job.idle_timeout, job.on_idle, job.retry) == (600, "down", Retry(attempts=3))
    assert desk.job(BASE + "resources: {autostop: false}").on_idle == "keep"


def test_mounts(desk):
    job = desk.job("""
        resources: {cloud: gcp}
        file_mounts:
          ~/sky_workdir/extra: .
          /made: {name: fresh}
          /read/: {source: "s3://a", mode: MOUNT_CACHED, config: {mount_cached: {read_only: true}}}
        volumes: {/mnt: claim}
        run: x
    """)
    assert job.inputs == {
        "extra": Input(source=str(desk.folder)),
        "/made": Input(source="gs://fresh", mode="stream", writable=True, create=True),
        "/read": Input(source="s3://a", mode="stream"),
    }
    assert (job.volumes, job.workdir) == ({"/mnt": Volume(name="claim")}, None)


def test_a_skyignore_replaces_gits_rules(desk):
    desk.write(".skyignore", "data")
    workdir = desk.job(BASE + "workdir: .").workdir
    assert (workdir.use_gitignore, workdir.ignore_files[0]) == (False, ".skyignore")


def test_skypilots_folder_is_the_workspace(desk):
    job = desk.job("num_nodes: 1\nrun: cd ~/sky_workdir/src")
    assert (job.run, job.node_env["SKY_WORKDIR"]) == ("cd ${SKY_WORKDIR}/src", "{FARCAST_WORKSPACE}")


def test_secrets_and_registry_passwords_stay_out_of_the_job(desk):
    reading = desk.read("""
        resources: {image_id: "docker:example.org/a"}
        envs: {SKYPILOT_DOCKER_USERNAME: me, SKYPILOT_DOCKER_PASSWORD: hunter22}
        secrets: {A: hunter23, B: null}
        run: x
    """)
    (job,) = reading.jobs
    assert reading.secret_values == {"A": "hunter23", "SKYPILOT_DOCKER_PASSWORD": "hunter22"}
    assert (job.image.username, job.image.password_secret) == ("me", "SKYPILOT_DOCKER_PASSWORD")
    assert "hunter" not in repr(job)


def test_a_secret_cannot_be_part_of_a_path(desk):
    assert "would show it" in desk.error(BASE + "secrets: {A: null}\nfile_mounts: {/a: 's3://$A'}").message


def test_a_task_without_run_only_sets_up(desk):
    assert "has no `run`" in desk.warning("num_nodes: 2\nsetup: x").message


def test_a_chain_of_one_task_is_that_task(desk):
    job = desk.job("name: chain\n---\nresources: {cpus: 2}\nrun: x")
    assert (job.name, job.shell) == ("chain", ("bash",))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BASE + "pool: {workers: 2}", "SkyPilot pool"),
        ("name: group\nexecution: parallel\n---\nrun: a\n---\nrun: b", "SkyPilot job group"),
    ],
)
def test_what_is_no_single_task_is_refused_by_name(desk, text, words):
    assert words in desk.error(text).message


def test_a_bucket_without_its_name_yet_is_not_dropped_silently(desk):
    text = BASE + "envs: {BUCKET: ''}\nfile_mounts: {/out: {name: $BUCKET}}"
    assert desk.warning(text).key == desk.error(text, launching=True).key == "file_mounts./out.name"


def test_a_service_is_one_replica_on_its_port(desk):
    policy = "{min_replicas: 1, max_replicas: 4, target_qps_per_replica: 2}"
    reading = desk.read(BASE + f"resources: {{ports: 8080}}\nservice: {{replica_policy: {policy}}}")
    assert reading.jobs[0].ports == ("8080",)
    assert [warning.key.rpartition(".")[2] for warning in reading.warnings] == [
        "max_replicas",
        "target_qps_per_replica",
    ]
    assert desk.job(BASE + "resources: {ports: [1, 2]}\nservice: {ports: 2, replicas: 1}").ports == ("2",)
    assert "resources.ports" in desk.warning(BASE + "service: {replicas: 1}").message
