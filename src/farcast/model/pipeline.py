"""A pipeline as its file describes it: steps that are jobs, and what each of them needs."""

from typing import Annotated

from msgspec import Struct

from farcast.model.fields import Count, Label, Line, doc
from farcast.model.job import STEP_SCHEME, Job

MOST_STEPS = 2000


class StepKeys(Struct, frozen=True, kw_only=True):
    """The keys that a step has beyond those of a job."""

    needs: Annotated[tuple[Label, ...], doc("Steps that have to succeed first. An input from a step implies it.")] = ()
    reuse: Annotated[
        tuple[Line, ...] | None,
        doc("Skip the step if these files (`true`: all), its settings and its inputs are as they were for a success."),
    ] = None
    sweep: Annotated[
        dict[Line, tuple[str, ...]], doc("Makes the step a sweep. For each key, its values or one Hydra sweep.")
    ] = {}
    parallel: Annotated[Count | None, doc("With `sweep`: trials at once.")] = None


class PipelineStep(Struct, frozen=True, kw_only=True):
    name: str
    job: Job
    needs: tuple[str, ...] = ()
    """Those that it takes inputs from are among them."""
    reuse: tuple[str, ...] | None = None
    sweep: dict[str, tuple[str, ...]] = {}
    parallel: int | None = None
    has_own_target: bool = False
    """`--on` replaces only the pipeline's own `target`."""
    line: int | None = None
    places: dict[str, str] = {}
    """As in a `Reading`."""


class Pipeline(Struct, frozen=True, kw_only=True):
    name: str
    steps: tuple[PipelineStep, ...]
    """Each comes after those that it needs."""
    file: str = ""


def step_part(location: str) -> tuple[str, str] | None:
    """Returns the step and the path of `step://NAME/PATH`, and None for any other location."""
    step, _, path = location.removeprefix(STEP_SCHEME).partition("/")
    return (step, path.strip("/")) if location.startswith(STEP_SCHEME) else None
