"""The machines of a Ray cluster, from the cloud's own description of them."""

from farcast.formats.source import Draft, Section, Source
from farcast.formats.tree import Node, tree_of
from farcast.model.fields import Amount


def machine_of(config: Section, cloud: str) -> Draft:
    """Reads an EC2 or Compute Engine instance description. Settings with no native key go to `cloud_options`."""
    source = config.source
    market = config.node("InstanceMarketOptions")
    machine: Draft = {
        "instance_types": config.node("InstanceType", "machineType"),
        "image_id": config.node("ImageId"),
        "spot": bool(market and "spot" in str(market.to_data()).lower()) or None,
    }
    rest = config.rest()
    for device in source.items(rest.get("BlockDeviceMappings"))[:1]:
        if size := (device.get("Ebs") or device).get("VolumeSize"):
            machine["disk"] = size.named(f"{device.origin}.Ebs.VolumeSize")
    if rest:
        machine["cloud_options"] = {cloud: rest}
    return {key: value for key, value in machine.items() if value is not None}


def add_cluster(job: Draft, head: Draft, workers: list[Draft], most: Node | None, source: Source) -> None:
    """Sets `nodes` to the head plus the least number of workers, and moves what all share into `resources`."""
    least = sum(source.read(tree_of(group.get("min_workers")), Amount) or 0 for group in workers)
    job["nodes"] = 1 + least
    for key in list(head["resources"]):
        values = [tree_of(group["resources"].get(key)).to_data() for group in (head, *workers)]
        if key != "cloud_options" and all(value == values[0] for value in values):
            job["resources"][key] = head["resources"][key]
            for group in (head, *workers):
                del group["resources"][key]
    job["ray"] = job.get("ray", {}) | {"head": head, "workers": workers, "max_workers": most}
