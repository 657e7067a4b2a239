"""The route to an agent that sees a pod's files: in that pod, or once it is gone, in one that mounts its volume."""

import contextlib
import re
import sys
import time
from collections.abc import Callable

from farcast.model.errors import GoneError, InputError, NotYetError, UnreachableError
from farcast.schedulers.kubernetes import manifests
from farcast.schedulers.kubernetes.namespace import Namespace, PodStatus
from farcast.transport import bootstrap
from farcast.transport.channel import Link
from farcast.transport.kubernetes.api import ApiError

_FRESH = 0.5
"""Seconds for which a pod that was seen running is entered without another look."""
JUST_ENDED = re.compile("container not found|container is in CONTAINER_EXITED|cannot exec in|no running task")
STATUS_LAG = 20
"""Seconds for which a pod's status may still show a container that has ended."""


class PodRoute:
    """The route to one pod. Each pod has only one, so routes compare by identity."""

    def __init__(
        self, namespace: Namespace, name: str, root: str, kubeconfig: str, volume_route: "Callable[[], PodRoute] | None"
    ) -> None:
        """`name` is WORKLOAD-RANK. `volume_route` gives the route to the volume, if the files are on one."""
        self.name = name
        self.root = root
        workload, _, rank = name.rpartition("-")
        self.place = (workload, int(rank))
        self._namespace = namespace
        self._kubeconfig = kubeconfig
        self._volume_route = volume_route
        self._seen: tuple[float, PodStatus] | None = None

    def saw(self, status: PodStatus) -> None:
        self._seen = (time.monotonic(), status)

    def look(self) -> PodStatus:
        self.saw(status := self._namespace.statuses([self.place])[self.place])
        return status

    def open(self, program: str, *, may_prompt: bool) -> Link:
        deadline = time.monotonic() + STATUS_LAG
        while True:
            try:
                return self._open(program)
            except UnreachableError as error:
                if not JUST_ENDED.search(str(error)) or time.monotonic() > deadline:
                    raise
            time.sleep(0.3)

    def shell(self, script: str, *, terminal: bool) -> list[str]:
        _, pod, container = self._exec_target()
        where = [self._kubeconfig, self._namespace.api.access.context, pod, container]
        return [
            sys.executable,
            "-P",
            "-m",
            "farcast.transport.kubernetes.shell",
            *where,
            "yes" if terminal else "",
            script,
        ]

    def hang_up(self) -> None:
        self._seen = None

    def require_start(self, status: PodStatus) -> None:
        """Raises NotYetError until it has started, and GoneError if it never will."""
        if not status.container:
            raise self._not_running_error(status)

    def await_start(self, tell: Callable[[str], None]) -> None:
        said = None
        while True:
            try:
                return self.require_start(self.look())
            except NotYetError as waiting:
                if waiting.reason and waiting.reason != said:
                    tell(said := waiting.reason)
                waiting.pause(2)

    def _open(self, program: str) -> Link:
        route, pod, container = self._exec_target()
        # Imported only now, since it needs the extra, whose absence the login has reported by this time.
        from farcast.transport.kubernetes.execution import Execution, PodChannel

        finding = bootstrap.find_python(program, None, first=manifests.INJECTED_PYTHON)
        # Until its init has unpacked the job and made this file, the pod would say that it has no such job.
        ready = f"until [ -e {manifests.USED} ] || [ -e {manifests.DONE} ]; do sleep 0.02; done; : > {manifests.USED}; "
        script = finding if container == manifests.STANDBY else ready + finding
        try:
            execution = Execution(self._namespace.api, pod, container, ["sh", "-c", script])
        except ApiError as error:
            route.hang_up()
            if error.status == 403:
                raise InputError(f"{error}. Farcast reads logs and outputs through `pods/exec`: ask for it.") from None
            raise UnreachableError(f"{self.name} is unreachable ({error})") from None
        return PodChannel(execution)

    def _exec_target(self) -> "tuple[PodRoute, str, str]":
        """Returns the route, the pod's path and the container to run a command in."""
        seen, self._seen = self._seen, None
        status = seen[1] if seen and seen[1].container and time.monotonic() - seen[0] < _FRESH else self.look()
        self._seen = None
        if status.pod and status.container:
            return self, self._namespace.path("Pod", status.pod["metadata"]["name"]), status.container
        if status.termination and self._volume_route:
            try:
                return self._volume_route()._exec_target()
            except GoneError as error:  # Only the pod that reads the volume has gone, and the files have not.
                raise UnreachableError(f"the volume of {self.name} is unreachable ({error})") from None
        raise self._not_running_error(status)

    def _not_running_error(self, status: PodStatus) -> UnreachableError:
        if status.termination:
            return GoneError(f"{self.name}: {status.termination.message}")
        return NotYetError(self._namespace.explain(status), self._pause)

    def _pause(self, seconds: float) -> None:
        with contextlib.suppress(UnreachableError):
            self._namespace.await_change(self.place[0], seconds)
