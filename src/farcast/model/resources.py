"""What a job needs from each of its machines."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from farcast.model.fields import CloudName, Count, GpuName, Label, Line, Minimum, Price, Size, doc

Vendor = Literal["nvidia", "amd", "google", "intel", "aws", "tenstorrent"]


class Gpus(Struct, frozen=True, kw_only=True):
    names: Annotated[tuple[GpuName, ...], doc("Any of these models will do; none named means any GPU.")] = ()
    count: Annotated[Annotated[int, Meta(ge=0, le=4096)] | None, doc("GPUs on each node. Default: 1.")] = None
    total: Annotated[Count | None, doc("GPUs over all nodes, on one node if possible; in place of `count`.")] = None
    vram: Annotated[Size | None, doc("Least memory of each GPU.")] = None
    node_vram: Annotated[Size | None, doc("Least memory of a node's GPUs together.")] = None
    compute_capability: Annotated[Minimum | None, doc("Least CUDA compute capability, such as 8.0.")] = None
    vendor: Annotated[Vendor | None, doc("Who makes the accelerator.")] = None

    short_form: ClassVar[str] = "gpus"


def combined(of_job: Gpus | None, of_choice: Gpus | None) -> Gpus | None:
    """What one of `any_of` says of its GPUs, and for the rest what the job says."""
    if of_job is None or of_choice is None:
        return of_choice or of_job
    given = {name: value for name, value in asdict(of_choice).items() if value not in (None, ())}
    unset = {"count": None, "total": None} if given.keys() & {"count", "total"} else {}
    return replace(of_job, **unset | given)


class Machine(Struct, frozen=True, kw_only=True):
    gpus: Annotated[Gpus | None, doc("`H100:8`, `H100`, `8`, or the long form.")] = None
    cpus: Annotated[Minimum | None, doc("Least number of CPUs.")] = None
    arch: Annotated[Literal["x86", "arm"] | None, doc("The CPUs' architecture.")] = None
    memory: Annotated[Size | None, doc("Least memory.")] = None
    shared_memory: Annotated[Size | None, doc("Least size of `/dev/shm`.")] = None
    disk: Annotated[Size | None, doc("Least disk space.")] = None
    disk_tier: Annotated[Literal["low", "medium", "high", "best"] | None, doc("Speed of a rented disk.")] = None
    persistent_disk: Annotated[Size | None, doc("A disk of this size that outlives the cluster.")] = None
    fast_network: Annotated[bool, doc("Require the fast interconnect between nodes.")] = False
    clouds: Annotated[tuple[CloudName, ...], doc("Clouds, or types of target such as `slurm`, that may be used.")] = ()
    regions: Annotated[tuple[Label, ...], doc("Regions, or areas such as `eu`, that may be used.")] = ()
    zones: Annotated[tuple[Label, ...], doc("Zones that may be used.")] = ()
    instance_types: Annotated[tuple[Label, ...], doc("Instance types that may be used.")] = ()
    image_id: Annotated[Line | None, doc("The disk image of a rented machine.")] = None
    image_ids: Annotated[dict[Label, Line], doc("Region: its disk image, in place of `image_id`.")] = {}
    tpu_runtime: Annotated[Label | None, doc("The software version of a TPU VM.")] = None
    reservation: Annotated[Label | None, doc("A cloud's capacity reservation to draw on.")] = None
    spot: Annotated[bool, doc("Rent machines that are cheaper and may be taken away.")] = False
    spot_fallback: Annotated[bool, doc("With `spot`: take on-demand machines when there are no spot ones.")] = False
    max_price: Annotated[Price | None, doc("Most dollars an hour for one node.")] = None
    cloud_options: Annotated[dict[CloudName, Any], doc("Cloud: settings in that cloud's own words.")] = {}


class Resources(Machine, frozen=True, kw_only=True):
    any_of: Annotated[tuple[Machine, ...], doc("Choices. Each adds its keys to those above, or replaces them.")] = ()
    ordered: Annotated[bool, doc("Try `any_of` in its order, not by price.")] = False


def choices(resources: Resources) -> list[Machine]:
    """Returns a machine for each entry of `any_of`, completed with the job's other `resources`."""
    base = Machine(**{name: getattr(resources, name) for name in Machine.__struct_fields__})
    plain, found = Machine(), []
    for other in resources.any_of or (plain,):
        given = {n: value for n in Machine.__struct_fields__ if (value := getattr(other, n)) != getattr(plain, n)}
        for name in given.keys() & {"cpus", "memory", "disk"}:
            given[name] = max(given[name], getattr(base, name) or 0)
        if "max_price" in given and base.max_price is not None:
            given["max_price"] = min(given["max_price"], base.max_price)
        found.append(replace(base, **given | {"gpus": combined(base.gpus, other.gpus)}))
    return found
