"""Gathers the credentials that one piece of work needs, and no others."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from farcast.controller.remote import ssh
from farcast.fleet import access, accounts, is_for_rent, rental_of
from farcast.formats.config import Config
from farcast.lifecycle import credentials, validation
from farcast.lifecycle.context import CommandContext, Context
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.targets import Targets
from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.launch import Target
from farcast.model.mandate import PRIVATE_FOLDER, Credentials, Mandate, SshHost
from farcast.model.submission import Submission
from farcast.model.transfers import remote_transfers
from farcast.providers.base import Exporting
from farcast.runner.protocol import PRIVATE
from farcast.runner.shared.files import read_file

_NOT_PASSED_ON = ("HOME", "CATALOG", "CLOUDS", "OWNER", "RUNNER")


class Needs(Struct, kw_only=True):
    """What the work uses, now or later."""

    submissions: list[Submission] = []
    targets: dict[bytes, Target] = {}
    clouds: set[str] = set()
    rentals: set[str] = set()

    def add(self, context: Context, submission: Submission, target: Target) -> None:
        self.submissions.append(submission)
        self.clouds.update(offer.target for offers in submission.worker_offers for offer in offers)
        if not is_for_rent(target):
            self.targets[msgspec.json.encode(target)] = target
        elif rental := context.fleet.rentals.get(rental_of(target) or ""):
            self.rentals.add(rental.id)
            self.clouds.update(offer.target for offer in (rental.offer, *rental.confirmed))
        else:
            meant = accounts.meant_by(target.name, submission.job.resources.clouds)
            self.clouds.update(cloud for cloud in meant if accounts.is_set_up(context.fleet, cloud))


class Gathered(Struct, frozen=True):
    mandate: Mandate
    words: list[str]
    """Each credential, as the user is told of it."""
    extras: set[str]


def read_keys(paths: Iterable[str]) -> dict[str, str]:
    """Returns the text of each private SSH key by its path."""
    found = {}
    for path in paths:
        if b"PRIVATE KEY" not in (text := read_file(os.path.expanduser(path)) or b""):
            raise InputError(f"{path} is no private SSH key. Name one such as ~/.ssh/id_ed25519 for the controller.")
        found[path] = text.decode(errors="replace")
    return found


def gather(context: Context, work: str, needs: Needs, at: Target, keys: dict[str, str]) -> Gathered:
    """Raises InputError if a controller on the target `at` could not do the work."""
    own = None if is_for_rent(at) else context.scheduler(at)
    is_here = bool(own and own.is_one_machine)
    found = [] if is_here else _of_targets(context, needs, at)
    found += [] if is_here else [_of_cloud(context, cloud) for cloud in sorted(needs.clouds)]
    for warning in filter(None, (one.warning for one in found)):
        context.warn(warning)
    config, notify_files, secrets = _configuration(context, needs)
    files = notify_files | {name: text for one in found for name, text in one.files.items()}
    files |= {f"ssh-key-{number}": text for number, text in enumerate(keys.values())}
    words = [*filter(None, (one.words for one in found)), *(f"the SSH key {path}" for path in keys)]
    secrets |= _secrets(context, work, needs.submissions)
    words += [f"the secret {name}" for name in secrets]
    buckets, indexes = _buckets(context, needs.submissions, words), _indexes(context, needs.submissions, secrets, words)
    client_key = None
    if needs.clouds:
        files["key"], files["key.pub"] = access.new_key(context.fleet)
        client_key = access.public_key(context.fleet)
        words.append("a new SSH key for this work's rented machines")
    schedulers = [] if is_here else [context.scheduler(target) for target in needs.targets.values()]
    mandate = Mandate(
        work=work,
        client_home=context.home.path if is_here else None,
        config=config,
        secrets=secrets,
        variables=_settings(context, needs) | {name: text for one in found for name, text in one.variables.items()},
        files=files,
        paths={path: [one.paths[path] for one in found if path in one.paths] for own in found for path in own.paths},
        hosts=_described(route for scheduler in schedulers for route in scheduler.ssh_hosts()),
        own_hosts=_described(own.ssh_hosts()) if own and own.has_host_pool else (),
        ssh_keys=tuple(name for name in files if name.startswith("ssh-key-")),
        client_key=client_key,
        buckets=buckets,
        indexes=indexes,
    )
    return Gathered(mandate, list(dict.fromkeys(words)), {one.extra for one in found if one.extra})


def _of_targets(context: NodeContext, needs: Needs, at: Target) -> list[Credentials]:
    found = []
    for target in needs.targets.values():
        found.append(own := context.scheduler(target).export_credentials())
        if own.is_local:
            raise InputError(
                f"{target.name} can be used only from this machine, and so not by a controller on {at.name}. "
                "Choose another target for the work, or `--controller local`."
            )
    return found


def _of_cloud(context: Context, cloud: str) -> Credentials:
    if not isinstance(provider := context.fleet.provider(cloud), Exporting):
        raise InputError(f"the plugin for {cloud} cannot pass its credentials on. Use `--controller local`.")
    return provider.export_credentials()


def _described(hosts: Iterable[tuple[str, str | None]]) -> tuple[SshHost, ...]:
    return tuple(ssh.describe(name, config) for name, config in dict.fromkeys(hosts))


def _settings(context: Context, needs: Needs) -> dict[str, str]:
    """Farcast's own variables, such as the address of a mirror."""
    own = {name: value for name, value in os.environ.items() if name.startswith("FARCAST_")}
    passed = {name: value for name, value in own.items() if name.removeprefix("FARCAST_") not in _NOT_PASSED_ON}
    return passed | {"FARCAST_CLOUDS": ",".join(needs.clouds), "FARCAST_OWNER": accounts.who(context.fleet)}


def _configuration(context: NodeContext, needs: Needs) -> tuple[dict[str, Any], dict[str, str], dict[str, str]]:
    """Returns the configuration, and the files and secrets that its `notify` names."""
    config, configured = Config(context.home.config), Targets(context)
    used = (configured.get(name) for name in {target.name for target in needs.targets.values()} & {*config.names})
    pinned = (context.scheduler(target).pin(Job(run="true")) for target in used)
    data: dict[str, Any] = {"targets": {target.name: {"type": target.type, **target.settings} for target in pinned}}
    if (notify := config.notify()) is None:
        return data, {}, {}
    data["notify"], files, email = msgspec.to_builtins(notify), {}, notify.email
    if email and email.ca_file:
        path = os.path.join(context.home.path, os.path.expanduser(email.ca_file))
        files["notify.pem"] = (read_file(path) or b"").decode("ascii", "ignore")
        data["notify"]["email"]["ca_file"] = f"{PRIVATE_FOLDER}/notify.pem"
    names = filter(None, [notify.webhook_secret, email and email.username and email.password_secret])
    return data, files, {str(name): credentials.required(str(name), context.secrets.get, "`notify`") for name in names}


def _secrets(context: CommandContext, work: str, submissions: Sequence[Submission]) -> dict[str, str]:
    found: dict[str, str] = {}
    ids = [*(record.id for record in context.jobs.of_work(work)), work]
    given = {name: value for one in ids for name, value in context.given_secrets.get(one, {}).items()}
    for job in _distinct(submission.job for submission in submissions):
        image = job.image
        logins = tuple(filter(None, [image.username_secret, image.password_secret])) if image else ()
        asking = Job(run="true", secrets=(*job.secrets, *logins))
        found |= validation.secret_values(context, asking, given)
    found.pop(PRIVATE, None)
    return found


def _buckets(context: NodeContext, submissions: Sequence[Submission], words: list[str]) -> dict[str, Any]:
    jobs = _distinct(submission.job for submission in submissions)
    found = credentials.bucket_logins([one for job in jobs for one in remote_transfers(job)], context.secrets.get)
    words += [f"{one.whose} for {url.split(' ')[2]}" for url, one in found.items() if one.whose]
    return {url: msgspec.to_builtins(one) for url, one in found.items()}


def _indexes(context: NodeContext, submissions: Sequence[Submission], secrets: dict[str, str], words: list[str]) -> Any:
    from farcast.data import index_settings
    from farcast.runner.shared.indexes import logins_in

    jobs = [submission.job for submission in submissions if submission.job.has_environment]
    found = index_settings.of_client(context.home.path, jobs[0].env | secrets) if jobs else None
    words += ["the logins of your package indexes"] if logins_in(msgspec.json.encode(found).decode()) else []
    return found


def _distinct(jobs: Iterable[Job]) -> list[Job]:
    return list({msgspec.json.encode([job.secrets, job.image, remote_transfers(job)]): job for job in jobs}.values())
