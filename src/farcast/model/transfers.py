"""Which of a job's inputs and outputs are in buckets. Pure."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from farcast.model.job import JOB_SCHEME, STEP_SCHEME, Input, Job, Output, is_url

_PLACEHOLDER = re.compile(r"\{(job_id|job_name)\}")
_AZURE_HOSTS = (".blob.core.windows.net", ".dfs.core.windows.net")


def is_web(url: str) -> bool:
    """A plain file on a web server, and no bucket."""
    scheme, _, rest = url.partition("://")
    return scheme.lower() in ("http", "https") and not rest.partition("/")[0].endswith(_AZURE_HOSTS)


def shown(url: str) -> str:
    """Without what may be a credential: a login, or a query, which is often a signature."""
    return re.sub(r"(?i)^(https?://)[^/]*@|^(\w+://)[^/:]*:[^@]*@", r"\1\2", url.partition("?")[0])


def without_credentials(job: Job) -> Job:
    def plain(place: str) -> str:
        return shown(place) if is_url(place) else place

    return replace(
        job,
        inputs={path: replace(given, source=plain(given.source)) for path, given in job.inputs.items()},
        outputs={path: replace(output, to=plain(output.to)) for path, output in job.outputs.items()},
        workdir=replace(job.workdir, git=shown(job.workdir.git)) if job.workdir and job.workdir.git else job.workdir,
    )


def deliverables(job: Job) -> list[tuple[str, Output]]:
    """The outputs, then the writable mounts, whose unsent files are outputs too. Their numbers start at 1."""
    mounts = [
        (path, Output(to=given.source, endpoint=given.endpoint, credentials=given.credentials))
        for path, given in job.inputs.items()
        if given.writable and is_url(given.source)
    ]
    return [*job.outputs.items(), *mounts]


def templates_of(job: Job) -> dict[str, str]:
    return {path: output.to for path, output in job.outputs.items() if _PLACEHOLDER.search(output.to)}


def with_destinations(job: Job, templates: Mapping[str, str], identifier: str) -> Job:
    """Fills in `{job_id}` and `{job_name}`. A name becomes one folder, whatever is in it."""
    name = re.sub(r"[^\w.+=@-]+", "-", job.name or identifier).lstrip(".") or identifier
    values = {"job_id": identifier, "job_name": name}
    filled = {path: _PLACEHOLDER.sub(lambda found: values[found[1]], to) for path, to in templates.items()}
    outputs = {path: replace(output, to=filled.get(path, output.to)) for path, output in job.outputs.items()}
    return replace(job, outputs=outputs) if templates else job


def url_of(transfer: Input | Output) -> str:
    return transfer.source if isinstance(transfer, Input) else transfer.to


def remote_transfers(job: Job) -> list[Input | Output]:
    transfers: list[Input | Output] = [*job.inputs.values(), *job.outputs.values()]
    return [one for one in transfers if is_url(url := url_of(one)) and not url.startswith((JOB_SCHEME, STEP_SCHEME))]


def needs_rclone(job: Job) -> bool:
    return any(not is_web(url_of(transfer)) for transfer in remote_transfers(job))


def store_key(transfer: Input | Output) -> str:
    """The name under which a node finds the credentials for it. It holds none itself."""
    url = url_of(transfer)
    key = f"{transfer.credentials} {transfer.endpoint or ''} {shown(url).rstrip('/')}"
    if url == shown(url):
        return key
    import hashlib

    return f"{key} {hashlib.sha256(url.encode(errors='replace')).hexdigest()[:16]}"
