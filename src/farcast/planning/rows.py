"""Reads a cloud's `vms.csv`. `GpuInfo` is ignored, because each cloud gives GPU memory in another unit there."""

import csv
import functools
import io
import math
import re
from collections.abc import Iterator

from farcast.model.errors import InputError
from farcast.model.names import gpu_name
from farcast.planning import gcp
from farcast.planning.shapes import Kind, Row

_NEEDED = ("InstanceType", "AcceleratorName", "AcceleratorCount", "vCPUs", "MemoryGiB", "Price", "Region")
_OPTIONAL = ("SpotPrice", "AvailabilityZone", "Arch")
_ARM = re.compile(r"^(t2a|c4a|n4a|a4x|a1|[a-z]+\d+g[a-z]*)[-.]|gh200")
_name = functools.cache(gpu_name)


def read(cloud: str, data: bytes, source: str) -> tuple[list[Row], list[tuple[str, str]]]:
    """The rows, and each GPU and region whose price was too low to be right and has been raised."""
    rows = list(_rows(data, source))
    if cloud == "gcp":
        rows, raised = gcp.raise_implausible_prices(rows)
        return list(gcp.with_hosts(rows)), raised
    # Lambda's two sizes of A100 and RunPod's Community Cloud show only in the type's name.
    return [
        (kind._replace(gpu="A100-80GB") if kind.gpu == "A100" and "_80gb" in kind.instance_type else kind, place)
        for kind, place in rows
        if kind.instance_type and not kind.instance_type.startswith("mac") and (kind.gpu or cloud != "runpod")
    ], []


def _rows(data: bytes, source: str) -> Iterator[Row]:
    utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = data.decode("utf-16" if utf16 else "utf-8-sig", "replace")
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        known = {name.lower(): name for name in (*_NEEDED, *_OPTIONAL)}
        reader.fieldnames = [known.get(name.strip().lower(), name) for name in reader.fieldnames or ()]
        if missing := [name for name in _NEEDED if name not in reader.fieldnames]:
            raise ValueError(f"there is no column `{missing[0]}`")
        for row in reader:
            if not any(str(cell or "").strip() for cell in row.values()):
                continue
            if None in row or None in row.values():
                raise ValueError("this row has more or fewer cells than the header")
            if not row["Region"].strip():
                continue
            count, name = _number(row["AcceleratorCount"]) or 0, row["AcceleratorName"].strip()
            arm = "arm" in row["Arch"] if row.get("Arch") else _ARM.search(row["InstanceType"])
            if count % 1:  # A slice of a GPU needs a driver that the images lack.
                continue
            gpu = _name(name) if name and count else None
            size = _number(row["vCPUs"]) or 0, _number(row["MemoryGiB"]) or 0
            yield (
                Kind(row["InstanceType"].strip(), gpu, int(count) if gpu else 0, *size, "arm" if arm else "x86"),
                (
                    row["Region"].strip(),
                    row.get("AvailabilityZone", "").strip() or None,
                    _number(row["Price"]),
                    _number(row.get("SpotPrice", "")),
                ),
            )
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"{source}:{max(1, reader.line_num)}: {error}. Mend it, or set FARCAST_CATALOG to another catalog."
        ) from None


def _number(text: str) -> float | None:
    try:
        number = float(text.strip() or "nan")
    except ValueError:
        raise ValueError(f"{text[:40]!r} is no number") from None
    return number if math.isfinite(number) and number >= 0 else None
