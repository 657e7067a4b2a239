"""Reads the `service` of a SkyPilot task, of which one replica runs."""

from farcast.formats.source import ONE_REPLICA, Draft, Section


def add_service(job: Draft, service: Section) -> None:
    """Adds the service's port. Call it after `resources.ports` has been read."""
    source = service.source
    if port := service.node("ports", "port"):
        job["ports"] = [port.beside(text)] if (text := source.text(port)) else []
    elif service.place and not job.get("ports"):
        source.warn(service.place, "has no port, so nothing is forwarded. Add `resources.ports`.")
    service.warn_of_replicas(service.node("replicas"))
    for key, node in service.entries("replica_policy").items():
        if key in ("min_replicas", "max_replicas"):
            service.warn_of_replicas(node)
        else:
            source.warn(node, f"has no effect: {ONE_REPLICA}.")
    service.drop({"load_balancing_policy": ONE_REPLICA, "readiness_probe": "Farcast does not probe a service"})
    service.drop({"tls": "the service is reached on this machine's loopback"})
