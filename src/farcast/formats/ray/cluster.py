"""Reads Ray's cluster file, with one head and one worker type or with `available_node_types`."""

from farcast.formats.paths import copied_input
from farcast.formats.ray.companions import own_shell
from farcast.formats.ray.machines import add_cluster, machine_of
from farcast.formats.source import Draft, Section
from farcast.model.fields import Amount
from farcast.model.names import cloud_name

_FOR_THE_AUTOSCALER = (
    *("autoscaling_mode", "target_utilization_fraction", "upscaling_speed", "initial_workers"),
    *("cluster_synced_files", "file_mounts_sync_continuously", "rsync_exclude", "rsync_filter", "no_restart"),
    "initialization_commands",
)


def add_cluster_file(job: Draft, cluster: Section, setup: list[str]) -> None:
    """Adds the cluster file's settings to `job`. The commands in `setup` run before the file's own."""
    source = cluster.source
    provider, auth = cluster.section("provider"), cluster.section("auth")
    cloud = cloud_name(provider.text("type") or "aws")
    zones = provider.text("availability_zone") or ""
    job["dependencies"] = []
    job["cluster"] = cluster.node("cluster_name")
    job["resources"] = {
        "clouds": ["ssh" if cloud == "local" else cloud],
        "regions": provider.node("region", "location"),
        "zones": [zone.strip() for zone in zones.split(",") if zone.strip()],
    }
    job["login"] = auth.node("ssh_user")
    if provider.read("cache_stopped_nodes", bool):
        job["on_idle"] = "stop"
    passed_on: Draft = {key: node for key in _FOR_THE_AUTOSCALER if (node := cluster.node(key)) and node.value != []}
    passed_on |= {key: rest for key, section in (("provider", provider), ("auth", auth)) if (rest := section.rest())}
    job["ray"] |= {"autoscaler": passed_on, "worker_idle_timeout": source.minutes(cluster.node("idle_timeout_minutes"))}
    _add_docker(job, cluster.section("docker"))
    for path, node in cluster.entries("file_mounts").items():
        if location := source.from_here(node):
            job["inputs"][path.rstrip("/") or path] = copied_input(path, location)
    job["setup"] = _script(setup + cluster.texts("setup_commands"))
    head, workers = _node_types(cluster, cloud)
    for role, groups in (("head", [head]), ("worker", workers)):
        commands, start = cluster.texts(f"{role}_setup_commands"), cluster.texts(f"{role}_start_ray_commands")
        for group in groups:
            group["setup"] = group.get("setup") or _script(commands)
            group["start"] = _script(start)
    add_cluster(job, head, workers, cluster.node("max_workers"), source)


def _script(commands: list[str]) -> str | None:
    return "".join(f"{own_shell(command)}\n" for command in commands) or None


def _add_docker(job: Draft, docker: Section) -> None:
    source = docker.source
    name = docker.text("image", "head_image")
    options = [word for item in docker.items("run_options") for word in source.words(item)]
    pull = docker.read("pull_before_run", bool)
    if name:
        job["image"] = {"name": name, "options": options, "pull": "missing" if pull is False else "always"}
    docker.drop({"container_name": "Farcast names its containers itself"})
    for node in docker.rest().values():
        source.warn(node, "has no effect: every node runs the same container.")


def _node_types(cluster: Section, cloud: str) -> tuple[Draft, list[Draft]]:
    source = cluster.source
    head: Draft = {"resources": machine_of(cluster.section("head_node"), cloud)}
    plain: Draft = {"resources": machine_of(cluster.section("worker_nodes"), cloud)}
    least, most = cluster.read("min_workers", Amount) or 0, cluster.read("max_workers", Amount)
    head_name, types = cluster.text("head_node_type"), cluster.entries("available_node_types")
    if not types:
        # In this form `max_workers` wins over `min_workers`.
        return head, [plain | {"min_workers": least if most is None else min(least, most), "max_workers": most}]
    if head_name not in types:
        source.error(
            cluster.node("available_node_types") or source.root, "lacks the `head_node_type`. Name one of them."
        )
    workers = []
    for name, node in types.items():
        node_type = source.section(node)
        machine, provides = machine_of(node_type.section("node_config"), cloud), node_type.entries("resources")
        fewest, limit = node_type.read("min_workers", Amount), node_type.node("max_workers")
        setup = _script(node_type.texts("worker_setup_commands"))
        node_type.drop({"docker": "every node runs the same container", "labels": "Farcast gives Ray no node labels"})
        if name == head_name:
            head = {"resources": dict(machine), "provides": provides}
        # Unless it says otherwise, the head's type has no workers.
        if name != head_name or fewest or source.read(limit, Amount):
            counts = {"min_workers": fewest, "max_workers": limit or most}
            workers.append({"name": name, "resources": machine, "provides": provides, "setup": setup, **counts})
    return head, workers
