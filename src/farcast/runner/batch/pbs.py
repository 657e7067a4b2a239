"""PBS's commands and what their answers mean. `qstat -F json` is not used: it prints invalid JSON, and drops jobs."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import time

from farcast.runner.batch.system import JobStatus, NoAnswer, System, clock_seconds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from farcast.runner.protocol.batch import SiteJob, SiteNode

_CAUSES = {
    -29: "timeout",
    -28: "timeout",
    -27: "out_of_memory",
    -26: "out_of_memory",
    -4: "node_failure",
    -14: "node_failure",
    -20: "node_failure",
    -11: "preemption",
}
"""By `Exit_status`, from the JOB_EXEC_ values of OpenPBS's job.h."""
_NO_ANSWER = re.compile(
    "cannot connect|connection re|timed out|communication failure|end of file|premature end|protocol", re.IGNORECASE
)
_LONGEST_LAG = 300
_FORGOTTEN = re.compile("Unknown Job Id|Job has finished")


def parse_jobs(text: str) -> dict[str, dict[str, str]]:
    """The attributes in `qstat -f`, by the job's number. A long value goes on in lines that start with a tab."""
    jobs: dict[str, dict[str, str]] = {}
    attributes: dict[str, str] = {}
    for line in text.replace("\n\t", "").split("\n"):
        if line.startswith("Job Id: "):
            attributes = jobs.setdefault(_number(line[8:]), {"id": line[8:].strip()})
        elif match := re.fullmatch(r" {4}([\w.]+) = (.*)", line):
            attributes.setdefault(match[1], match[2])  # A variable's own line breaks are printed as they are.
    return jobs


class Pbs(System):
    title, submitter, id_variable = "PBS", "qsub", "PBS_JOBID"
    log_signs = (
        (r"PBS: job killed: (walltime|cput)", "timeout"),
        (r"PBS: job killed: v?mem|Cgroup mem(sw|ory)? limit exceeded", "out_of_memory"),
        (r"PBS: job killed: node", "node_failure"),
    )

    def submit(self, folder: str, hidden: Collection[str], lock: int | None = None, options: Sequence[str] = ()) -> str:
        # Without -f, qsub leaves a process of its own behind on the login node.
        command = [self._program("qsub"), "-f", *options, "job.sh"]
        status, output, errors = self._call(command, folder=folder, without=[*hidden, "PBS_DPREFIX"], lock=lock)
        if handles := re.findall(r"(?m)^\d+(?:\[\])?(?:\.\S+)?$", output):
            return str(handles[-1])
        raise self._submit_error(status, output, errors, _NO_ANSWER)

    def element(self, handle: str, index: int) -> str:
        return handle.replace("[]", f"[{index}]")

    def array_of(self, handle: str) -> str:
        return re.sub(r"\[\d+\]", "[]", handle)

    def dependency_options(self, dependencies: Sequence[str]) -> list[str]:
        return ["-W", f"depend={','.join(dependencies)}"]

    def find(self, folder: str) -> str | None:
        import pwd

        status, output, errors = self._with_history("qselect", "-u", pwd.getpwuid(os.getuid()).pw_name)
        if status:
            raise NoAnswer(f"qselect failed ({errors})")
        jobs = self._jobs(output.split()).values() if output.split() else ()
        logs = (f":{folder}/batch.log", f":{folder}/^array_index^/batch.log")
        return next((job["id"] for job in jobs if job.get("Output_Path", "").endswith(logs)), None)

    def look(self, handles: Sequence[str]) -> dict[str, JobStatus]:
        jobs = self._jobs(handles)
        return {handle: _job_status(jobs[_number(handle)]) for handle in handles if _number(handle) in jobs}

    def cancel(self, handle: str) -> None:
        status, _, errors = self._run("qdel", handle)
        if status and not _FORGOTTEN.search(errors) and "invalid for state" not in errors:
            raise NoAnswer(f"qdel failed ({errors})")

    def enter(self, handle: str, host: str, script: str, *, terminal: bool) -> list[str]:
        inside = f"exec env PBS_JOBID={shlex.quote(handle)} sh -c {shlex.quote(script)}"
        return ["ssh", "-t" if terminal else "-T", "-oLogLevel=ERROR", host, inside]

    def summary(self) -> str:
        queues = [row.split()[0] for row in self._answer("qstat", "-Q").splitlines()[2:] if row.strip()]
        return f"PBS {self._answer('qstat', '--version').split()[-1]}; queues {', '.join(queues)}"

    def load(self) -> tuple[list[SiteNode], list[SiteJob]]:
        from farcast.runner.batch import load

        nodes, jobs = self._answer("pbsnodes", "-av"), self._answer("qstat", "-f", "-t")
        return load.pbs_nodes(nodes), load.pbs_jobs(parse_jobs(jobs))

    def hosts(self) -> list[str]:
        return list(dict.fromkeys(_node_file()))

    def seconds_left(self, handle: str) -> float | None:
        job = self._jobs([handle]).get(_number(handle), {})
        limit = clock_seconds(job.get("Resource_List.walltime", ""))
        used = clock_seconds(job.get("resources_used.walltime", "")) or 0
        with contextlib.suppress(ValueError):  # That figure is only brought up to date every minute or two.
            since_start = time.time() - time.mktime(time.strptime(job.get("stime", "")))
            used = since_start if 0 < since_start - used < _LONGEST_LAG else used
        return limit and limit - used

    def launch_commands(self, launcher: list[str], hosts: list[str], first: int, command: list[str]) -> list[list[str]]:
        program, lines, ranks = self._program(launcher[0]), _node_file(), range(first, len(hosts))
        if launcher[0] == "ssh":
            return [[program, "-T", "-oBatchMode=yes", hosts[n], shlex.join([*command, str(n)])] for n in ranks]
        return [[program, "-n", str(lines.index(hosts[n])), "--", *command, str(n)] for n in ranks]

    def requeue(self, handle: str, folder: str) -> str:
        """`qrerun` is for operators, so the script is submitted anew."""
        return self.submit(folder, ())

    def _jobs(self, handles: Sequence[str]) -> dict[str, dict[str, str]]:
        """Describes these jobs. Raises NoAnswer unless each is either described or said to be unknown."""
        status, output, errors = self._with_history("qstat", "-f", *handles)
        jobs = parse_jobs(output)
        lines = filter(_FORGOTTEN.search, errors.splitlines())
        forgotten = {number for line in lines for number in re.findall(r"\s(\d+\b(?:\[\d*\])?)", line)}
        if any(_number(handle) not in jobs and _number(handle) not in forgotten for handle in handles):
            raise NoAnswer(f"qstat failed ({errors or f'status {status}'})")
        return jobs

    def _with_history(self, name: str, *arguments: str) -> tuple[int, str, str]:
        answer = self._run(name, "-x", *arguments)
        return self._run(name, *arguments) if "maintain job history" in answer[2] else answer


def _number(handle: str) -> str:
    """A job's id without the server's name, which PBS prints in full in some places and cuts short in others."""
    return handle.strip().partition(".")[0]


def _node_file() -> list[str]:
    with open(os.environ["PBS_NODEFILE"], encoding="utf-8") as file:
        return file.read().split()


def _job_status(job: dict[str, str]) -> JobStatus:
    state, comment = job.get("job_state"), job.get("comment", "")
    if state in ("R", "E", "S", "U", "B"):
        return JobStatus("running", "is suspended" if state in ("S", "U") else "")
    if state not in ("F", "X"):
        start = job.get("estimated.start_time")
        words = ("is held" if state == "H" else "is queued") + (f" ({comment})" if comment else "")
        return JobStatus("waiting", words + (f", expected to start at {start}" if start else ""))
    code = job.get("Exit_status")
    cause = _CAUSES.get(int(code)) if code and code.lstrip("-").isdigit() else None
    if cause is None and "preempt" in comment.lower():
        cause = "preemption"
    elif cause is None and (code is None or "terminated" in comment or job.get("substate") == "91"):
        cause = "cancelled"
    detail, runs = "; ".join(filter(None, [code and f"Exit_status {code}", comment])), job.get("run_count", "")
    return JobStatus("over", detail, cause, int(runs) if runs.isdigit() else 0)
