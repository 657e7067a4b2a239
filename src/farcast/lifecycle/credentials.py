"""What a job's runners need, and its scripts must not get: the logins of its registry, indexes, buckets and messages.

They travel as one more secret, so every scheduler protects them as it does the job's own.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from farcast.lifecycle.context import HomeContext
from farcast.model.errors import InputError
from farcast.model.job import Image, Input, Job, Output
from farcast.model.transfers import is_web, remote_transfers, shown, store_key, url_of
from farcast.runner.shared.files import read_file
from farcast.store.home import Home

if TYPE_CHECKING:
    from farcast.data.stores.chain import Access
    from farcast.model.notify import Email
    from farcast.runner.protocol.spec import Notify, Private, Release

_PORTS = {"starttls": 587, "implicit": 465, "none": 25}

Lookup = Callable[[str], str | None]
"""A secret by its name, without the environment."""


def private_of(context: HomeContext, job: Job, secret: Lookup, *, only_stores: bool = False) -> "Private":
    private: Private = {
        "registry": None,
        "stores": {},
        "release": release(),
        "notify": None,
        "indexes": None,
        "hidden": [],
        "expiry": {},
        "addresses": {
            store_key(given): given.source
            for given in job.inputs.values()
            if is_web(given.source) and given.source != shown(given.source)
        },
    }
    if not only_stores:
        if job.image and (login := _login(job.image, secret)):
            private["registry"] = login
            private["hidden"].append(login[1])
        private["notify"] = notify_of(context.home, context.secrets.get, job)
        if job.has_environment:
            from farcast.data import index_settings
            from farcast.runner.shared.indexes import logins_in

            own = {name: secret(name) or os.environ.get(name, "") for name in job.secrets}
            lent = context.posting and context.posting.mandate.indexes
            private["indexes"] = lent or index_settings.of_client(context.home.path, job.env | own)
            private["hidden"] += logins_in(" ".join([json.dumps(private["indexes"]), *own.values()]))
    if buckets := [transfer for transfer in remote_transfers(job) if not is_web(url_of(transfer))]:
        from farcast.data.stores.resolve import secret_parts, store_of

        found = {} if context.posting else _logins(buckets, secret)
        for key, transfer in {store_key(transfer): transfer for transfer in buckets}.items():
            access = _lent(context.posting.mandate.buckets, key) if context.posting else found[key]
            private["stores"][key] = store_of(transfer, access)
            private["hidden"] += secret_parts(access)
            if access.expires:
                private["expiry"][key] = access.expires
    return private


def bucket_logins(transfers: Iterable[Input | Output], secret: Lookup) -> "dict[str, Access]":
    """Returns the access to each place in a bucket. For one that depends on a job's id, it is to the folder above."""

    def fixed(one: Input | Output) -> Input | Output:
        is_template = isinstance(one, Output) and "{" in one.to
        return replace(one, to=url_of(one).partition("{")[0].rpartition("/")[0]) if is_template else one

    return _logins([fixed(one) for one in transfers if not is_web(url_of(one))], secret)


def _logins(buckets: list[Input | Output], secret: Lookup) -> "dict[str, Access]":
    from farcast.data.stores.chain import Variables
    from farcast.data.stores.resolve import access_to

    written = {store_key(one) for one in buckets if isinstance(one, Output) or one.writable}
    distinct = {store_key(one): one for one in buckets}
    return {key: access_to(one, Variables(secret), writing=key in written) for key, one in distinct.items()}


def _lent(logins: dict[str, Any], key: str) -> "Access":
    from farcast.data.stores.chain import Access

    start = max(filter(key.startswith, logins), key=len)
    access = msgspec.convert(logins[start], Access)
    return replace(access, path=access.path + key.removeprefix(start))


def encoded(private: "Private") -> str | None:
    """None if there is nothing in it."""
    needed = any(map(private.get, ("registry", "stores", "addresses", "notify", "indexes")))
    return json.dumps(private) if needed else None


def required(name: str, secret: Lookup, purpose: str) -> str:
    if value := secret(name) or os.environ.get(name):
        return value
    raise InputError(f"{purpose} needs the secret {name}. Run `farcast secrets set {name}`, or export it.")


def release() -> "Release":
    """The environment can name a mirror of the pinned release, or another build with its checksum."""
    from farcast.runner.shared.releases import OFFICIAL

    checksum = os.environ.get("FARCAST_RCLONE_SHA256")
    return {
        "url": os.environ.get("FARCAST_RCLONE_URL") or OFFICIAL["url"],
        "sha256": dict.fromkeys(OFFICIAL["sha256"], checksum) if checksum else OFFICIAL["sha256"],
    }


def _login(image: Image, secret: Lookup) -> list[str] | None:
    if not (image.username or image.username_secret or image.password_secret):
        return None
    purpose = f"the registry of {image.name}"
    user = required(image.username_secret, secret, purpose) if image.username_secret else image.username
    if not (user and image.password_secret):
        raise InputError(f"to log in to {purpose}, give both `image.username` and `image.password_secret`.")
    return [user, required(image.password_secret, secret, purpose)]


def notify_of(home: Home, secret: Lookup, job: Job) -> "Notify | None":
    """Returns None if this job sends no message."""
    from farcast.formats.config import Config

    settings = Config(home.config).notify() if home.mentions_notify() else None
    if settings is None or not (settings.email or settings.webhook_secret):
        return None
    if not (when := settings.when if job.notify is None else job.notify):
        return None
    webhook = settings.webhook_secret and required(settings.webhook_secret, secret, "`notify`").strip()
    if webhook and not re.fullmatch(r"https?://[^\s/@]+(/[!-~]*)?", webhook):  # Python's own errors would quote it.
        raise InputError(
            f"the secret {settings.webhook_secret} is no URL without a login. Set it to the webhook's address."
        )
    email = _email(home, secret, settings.email) if settings.email else None
    from farcast.store.console import ConsoleFile

    console = record.url if (record := ConsoleFile(home).read()) else None
    return {"when": list(when), "after": settings.after, "email": email, "webhook": webhook, "console": console}


def _email(home: Home, secret: Lookup, email: "Email") -> dict[str, Any]:
    authority = None
    if email.ca_file:
        path = os.path.join(home.path, os.path.expanduser(email.ca_file))
        if not os.path.isfile(path):
            raise InputError(f"`notify.email.ca_file` names {path}, which is no file. Fix {home.config}.")
        authority = (read_file(path) or b"").decode("ascii", "ignore")
    return {
        "to": email.to,
        "sender": email.sender or (email.username if "@" in (email.username or "") else email.to[0]),
        "host": email.host,
        "port": email.port or _PORTS[email.tls],
        "tls": email.tls,
        "authority": authority,
        "username": email.username,
        "password": email.username and required(email.password_secret, secret, "`notify.email`"),
    }
