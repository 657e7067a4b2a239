"""Finds a job's GPUs among the names that a Slurm site has given its own. Pure."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from farcast.model.errors import InputError
from farcast.schedulers.fitting import word_runs


class NodeKind(Struct, frozen=True):
    """One line of `sinfo` that has GPUs."""

    partition: str
    default: bool
    types: tuple[str, ...]
    features: tuple[str, ...]
    cpus_per_gpu: int = 0


class Choice(Struct, frozen=True):
    type: str | None = None
    feature: str | None = None
    partition: str | None = None
    """Set if the default partition has no such GPUs."""
    warning: str | None = None


def choose(
    names: Sequence[str], given: Mapping[str, str], kinds: Sequence[NodeKind] | None, partition: str | None
) -> Choice:
    """Finds the site's name for one of `names`. Raises InputError if the site names its GPUs and has none of these.

    `kinds` is None if the site has not been asked.
    """
    if own := next((given[name] for name in names if name in given), None):
        return Choice(own)
    if kinds is None:
        return Choice(names[0].lower() if names else None)
    usable = [kind for kind in kinds if partition is None or kind.partition in partition.split(",")]
    usable.sort(key=lambda kind: not kind.default)

    def elsewhere(kind: NodeKind) -> str | None:
        return None if partition or kind.default else kind.partition

    if not names:
        return Choice(partition=elsewhere(usable[0]) if usable else None)
    for name in names:
        for kind in usable:
            if found := _best(name, kind.types):
                return Choice(found, partition=elsewhere(kind))
            if found := _best(name, kind.features):
                return Choice(feature=found, partition=elsewhere(kind))
    wanted, known = " or ".join(names), sorted({one for kind in usable for one in kind.types})
    if known:
        raise InputError(
            f"{f'the partition {partition}' if partition else 'this cluster'} has no {wanted} GPU, only "
            f"{', '.join(known)}. Change `resources.gpus` or the partition, or give the target "
            f"`gpu_types: {{{names[0]}: NAME}}`."
        )
    return Choice(warning=f"this cluster does not name its GPUs, so the job may get others than {wanted}.")


def cpus_per_gpu(choice: Choice, kinds: Sequence[NodeKind], partition: str | None) -> int:
    """Returns one GPU's share of the CPUs on the smallest node that the job may get, or 0 if that is unknown."""
    wanted = partition or choice.partition
    shares = [
        kind.cpus_per_gpu
        for kind in kinds
        if (kind.partition in wanted.split(",") if wanted else kind.default)
        and (not choice.type or choice.type in kind.types)
        and (not choice.feature or choice.feature in kind.features)
    ]
    return min(shares, default=0)


def _best(name: str, candidates: Sequence[str]) -> str | None:
    """Finds the best match by whole words, so an A10 is no A100. The shortest wins: a whole GPU, not a slice of it."""
    wanted = re.findall(r"[a-z0-9]+", name.lower())

    def has_all(candidate: str) -> bool:
        runs = word_runs(candidate)
        return "".join(wanted) in runs or all(word in runs or word.removesuffix("gb") in runs for word in wanted)

    return min(filter(has_all, candidates), key=len, default=None)
