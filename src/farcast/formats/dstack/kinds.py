"""What dstack's services and dev environments have that its tasks lack."""

from farcast.formats.source import ONE_REPLICA, Draft, Section

SERVICE, DEV_ENVIRONMENT = "service", "dev-environment"

_NO_GATEWAY = "the service is reached on this machine's loopback, and through no gateway"
_EDITORS = ("vscode", "cursor", "windsurf")


def replica_of(service: Section) -> Section:
    """Returns the section with the commands and resources of the one replica that runs."""
    source, replicas = service.source, service.node("replicas")
    service.drop(dict.fromkeys(("scaling", "router"), ONE_REPLICA))
    if replicas is None or not isinstance(replicas.value, list):
        service.warn_of_replicas(replicas)
        return service
    first, *others = source.items(replicas) or [replicas.beside({})]
    for other in others:
        source.warn(other, f"has no effect: {ONE_REPLICA}, of the first group.")
    group = source.section(first)
    group.drop(dict.fromkeys(("scaling", "router"), ONE_REPLICA))
    group.warn_of_replicas(group.node("count"))
    return group


def add_service(job: Draft, service: Section) -> None:
    """Adds the service's container port. The local half of `port` is only for dstack's gateway."""
    source = service.source
    if port := service.required("port"):
        inner = source.section(port) if isinstance(port.value, dict) else None
        text = source.text(inner.required("container_port")) if inner else source.text(port)
        job["ports"] = [port.beside(text.rpartition(":")[2])] if text else []
        if inner:
            inner.accept("local_port")
    service.drop(dict.fromkeys(("gateway", "https", "auth", "rate_limits", "model"), _NO_GATEWAY))
    service.drop({"probes": "Farcast does not probe a service"})
    service.accept("strip_prefix")


def dev_script(environment: Section, init: str | None) -> str:
    """A script that runs `init`, prints how to open the editor, and sleeps until it is cancelled."""
    editor = environment.node("ide")
    name = (environment.source.text(editor) or "").lower()
    if editor and name not in _EDITORS:
        environment.source.warn(editor, f"has no effect: Farcast has a link only for {', '.join(_EDITORS)}.")
    environment.drop({"version": "the editor installs its own server"})
    if (idle := environment.node("inactivity_duration")) and str(idle.value).lower() not in ("off", "false"):
        environment.source.warn(idle, "has no effect: it runs until it is cancelled. Set `max_duration`.")
    lines = [r"Ready. \`farcast ssh --config\` makes it the SSH host $FARCAST_JOB_ID.farcast"]
    if name in _EDITORS:
        lines.append(f"{name}://vscode-remote/ssh-remote+$FARCAST_JOB_ID.farcast$PWD")
    start = f"{{\n{init}}} || exit\n" if init else ""
    return start + "".join(f'echo "{line}"\n' for line in lines) + "while :; do sleep 3600; done\n"
