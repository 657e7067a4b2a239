"""The controller itself: what its job runs. It drives the work with the same loop as any command, and then ends."""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import time

import msgspec

from farcast.controller.loop import Controller
from farcast.controller.remote import files, ssh
from farcast.controller.scope import Following, Scope
from farcast.fleet import is_for_rent
from farcast.fleet.machines import Machines
from farcast.lifecycle import targets
from farcast.lifecycle.actions import placing
from farcast.lifecycle.context import Context
from farcast.model.errors import FarcastError
from farcast.model.events import Event, Notice
from farcast.model.launch import Detours
from farcast.model.mandate import PRIVATE_FOLDER, Mandate, Posting
from farcast.model.record import JobRecord
from farcast.runner.protocol import LOGIN_FILE, MANDATE_FILE, TEMPORARY
from farcast.runner.shared.files import list_folder, private_folder, read_file, replace_file
from farcast.runner.shared.objects import Objects
from farcast.store import transfer
from farcast.workloads import planned

_PUBLISH_EVERY = 0.2
_PAUSE = 5
_WAIT_FOR_SILENT_NODES = 3600
"""Seconds that it goes on, once all has ended, for the sake of machines that it could not yet give back."""


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))  # Its records are whole at any moment.
    outputs = os.environ["FARCAST_OUTPUT_DIR"]
    folder = os.path.dirname(os.path.dirname(outputs))
    if (text := read_file(os.path.join(folder, MANDATE_FILE))) is None:
        print("error: the command that was submitting this controller died before it could send the credentials.")
        return 1
    mandate = msgspec.json.decode(text, type=Mandate)
    context = _set_up(folder, outputs, mandate)
    try:
        _check_targets(context, mandate.work)
        _Driver(context, folder, mandate.work).drive()
    except FarcastError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    finally:
        context.close()
    return 0


def _set_up(folder: str, outputs: str, mandate: Mandate) -> Context:
    """Its home and its credentials are in the folder that the runner deletes. Only links lead from there to outputs."""
    private = os.path.dirname(os.path.join(folder, MANDATE_FILE))
    home, spec = private_folder(os.path.join(private, "home")), json.loads(read_file(f"{folder}/spec.json") or b"")
    for name, text in mandate.files.items():
        replace_file(os.path.join(private, name), text.encode())
        os.chmod(os.path.join(private, name), 0o600)
    for name in files.HANDED_BACK:
        if os.path.isfile(seeded := os.path.join(files.SEED, name)):
            shutil.copy(seeded, outputs)
        else:
            shutil.copytree(private_folder(os.path.abspath(seeded)), os.path.join(outputs, name))
        os.symlink(os.path.join(outputs, name), os.path.join(home, name))
    shutil.copy(os.path.join(files.SEED, "identity"), home)
    config = json.dumps(mandate.config).replace(PRIVATE_FOLDER, json.dumps(private)[1:-1])
    replace_file(os.path.join(home, "config.yaml"), config.encode())
    os.environ.update({name: value.replace(PRIVATE_FOLDER, private) for name, value in mandate.variables.items()})
    os.environ.update({"FARCAST_CATALOG": os.path.abspath(files.CATALOG)} if os.path.isdir(files.CATALOG) else {})
    os.environ["XDG_RUNTIME_DIR"] = _runtime_folder(folder)
    login = json.loads(read_file(os.path.join(folder, LOGIN_FILE)) or b"")
    detours = _detours(mandate, private, spec["hosts"][0], login)
    context = Context(home, _log, Posting(mandate, detours, os.path.join(private, "key")))
    for name, value in mandate.secrets.items():
        context.secrets.set(name, value)
    node = os.path.dirname(os.path.dirname(folder))
    context.snapshots.copy_from(Objects(os.path.join(node, "objects")), spec["carried"])
    for rental in context.fleet.rentals.active():
        Machines(context.fleet, rental.id).refresh()
    return context


def _runtime_folder(folder: str) -> str:
    """The sockets of its SSH connections need a short path, and must not be shared with the user's own commands."""
    made = tempfile.mkdtemp(prefix="farcast-", dir="/tmp")
    known = json.loads(read_file(path := os.path.join(folder, TEMPORARY)) or b"[]")
    replace_file(path, json.dumps([*known, made]).encode())
    return made


def _detours(mandate: Mandate, private: str, own_name: str, login: dict[str, str]) -> Detours:
    own = next((host for host in mandate.own_hosts if host.name == own_name), None)
    keys, configs = [os.path.join(private, name) for name in mandate.ssh_keys], {}
    host_keys = "".join(one.host_keys for host in mandate.hosts for one in (host, *host.jumps))
    replace_file(known := os.path.join(private, "known_hosts"), host_keys.encode())
    for number, host in enumerate(mandate.hosts):
        path = None if own and host.address == own.address else os.path.join(private, f"ssh-config-{number}")
        if path:
            replace_file(path, ssh.configuration(host, own, keys, known).encode())
        configs[host.name] = path
    paths = {
        path: os.pathsep.join(os.path.join(private, name) for name in dict.fromkeys(names))
        for path, names in mandate.paths.items()
    }
    return Detours(ssh_configs=configs, paths=paths, login=tuple(login.items()))


def _check_targets(context: Context, work: str) -> None:
    """A controller that cannot reach its work ends at once, while the user is still there to hear of it."""
    try:
        launches = [record.launch for record in context.jobs.of_work(work) if record.active]
        for launch in {launch.target.name: launch for launch in launches}.values():
            reports = context.observe(launch, seconds=60, may_prompt=False)
            if all(report.unreachable for report in reports):
                raise FarcastError(reports[0].unreachable)
        to_come = plan.to_come() if (plan := planned.unfinished(context, work)) else ()
        for name, submission in {name: submission for submission, name in to_come}.items():
            places = targets.destinations(context, submission.job, submission.project, name, None)
            if not is_for_rent(places[0].target):
                placing.place(context, msgspec.structs.replace(submission.job, inputs={}), places, ())
    except FarcastError as error:
        advice = " `--controller-key FILE` gives it an SSH key." if "Permission denied" in str(error) else ""
        raise FarcastError(f"the controller cannot reach the work: {str(error).rstrip('.')}.{advice}") from None


class _Driver:
    def __init__(self, context: Context, folder: str, work: str) -> None:
        self._context = context
        self._folder = folder
        self._work = work
        self._cancelled: set[str] = set()
        self._published: object = None
        self._next_publication = 0.0

    def drive(self) -> None:
        work, following = [self._work], Following(logs=False, replays=False)
        scope = Scope(
            lifetime="ended", jobs=work, groups=work, rentals=True, following=following, saves_logs=True, fetches=True
        )
        deadline = None
        while True:
            try:
                for _ in Controller(self._context, scope).run():
                    self._pass_on_cancels()
                    self._publish()
            except FarcastError as error:
                self._context.warn(str(error))
            if self._has_ended():
                deadline = deadline or time.monotonic() + _WAIT_FOR_SILENT_NODES
                if not self._holds_machines() or time.monotonic() > deadline:
                    return
            self._publish()
            time.sleep(_PAUSE)

    def _records(self) -> list[JobRecord]:
        return self._context.jobs.of_work(self._work)

    def _has_ended(self) -> bool:
        plan = planned.unfinished(self._context, self._work)
        return not any(record.active for record in self._records()) and (plan is None or plan.is_left_to_client())

    def _holds_machines(self) -> bool:
        return any(record.open and not self._context.keeps_files(record.launch) for record in self._records())

    def _pass_on_cancels(self) -> None:
        asked = {name.removeprefix(files.CANCEL) for name in list_folder(self._folder) if name.startswith(files.CANCEL)}
        for cancelled in asked - self._cancelled:
            self._cancelled.add(cancelled)
            with contextlib.suppress(FarcastError):  # It is on record, and the loop tells the nodes once it can.
                planned.cancel(self._context, cancelled)

    def _publish(self) -> None:
        home = self._context.home.path
        stamps = [os.stat(os.path.join(home, name)).st_mtime_ns for name in ("state.db", "rentals")]
        if stamps != self._published and (began := time.monotonic()) >= self._next_publication:
            self._published = stamps
            replace_file(os.path.join(self._folder, files.PROGRESS), transfer.archive(self._context))
            self._next_publication = time.monotonic() + max(_PUBLISH_EVERY, 10 * (time.monotonic() - began))


def _log(event: Event) -> None:
    if isinstance(event, Notice):
        print(time.strftime("%H:%M:%S"), event.text, flush=True)


if __name__ == "__main__":
    os._exit(main())
