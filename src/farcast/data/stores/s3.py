"""Amazon S3, Cloudflare R2, and whatever else speaks S3."""

import configparser
import datetime
import json
import os

from msgspec import Struct

from farcast.data.stores.chain import Access, Variables, ask
from farcast.model.errors import InputError

_INDIRECT = ("role_arn", "sso_session", "sso_start_url", "credential_process", "login_session")


class _Key(Struct, frozen=True):
    identifier: str
    secret: str
    token: str
    whose: str
    expires: float | None = None


def access(scheme: str, path: str, endpoint: str | None, variables: Variables, *, look_up: bool) -> Access:
    name = variables.get("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or "default"
    profile = _section(variables.get("AWS_CONFIG_FILE") or "~/.aws/config", f"profile {name}", name)
    profile |= _section(variables.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", name)
    region = variables.get("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
    if scheme == "r2":
        endpoint, region = endpoint or _r2_endpoint(variables), "auto"
    elif scheme == "s3":
        endpoint = endpoint or variables.get("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or profile.get("endpoint_url")
    key = None
    if look_up:
        key = _r2_key(variables) if scheme == "r2" else None
        key = key or _variables_key(variables, "AWS") or _profile_key(name, profile, of_amazon=endpoint is None)
    provider = "Cloudflare" if scheme == "r2" else "Other" if endpoint else "AWS"
    settings = {"type": "s3", "provider": provider, "region": region, "no_check_bucket": "true"}
    if endpoint:
        settings |= {"endpoint": endpoint, "list_version": "2"}
    elif region != "us-east-1":
        settings["location_constraint"] = region
    brand = "R2" if scheme == "r2" else "AWS"
    how_to_log_in = f"Store {brand}_ACCESS_KEY_ID and {brand}_SECRET_ACCESS_KEY with `farcast secrets set`"
    if scheme == "s3":
        how_to_log_in += ", or run `aws configure`"
    hidden = (
        {"access_key_id": key.identifier, "secret_access_key": key.secret, "session_token": key.token} if key else {}
    )
    return Access(
        path=path,
        settings=settings,
        hidden={name: value for name, value in hidden.items() if value},
        whose=key.whose if key else None,
        expires=key.expires if key else None,
        how_to_log_in=how_to_log_in,
    )


def _section(path: str, *names: str) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read(os.path.expanduser(path), encoding="utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        # The parser's own message quotes the line, which may hold a key.
        line = getattr(error, "lineno", None) or getattr(error, "errors", [[1]])[0][0]
        raise InputError(f"{path}:{line}: this is no `[section]` and no `key = value`. Fix that line.") from None
    return next((dict(parser[name]) for name in names if parser.has_section(name)), {})


def _variables_key(variables: Variables, brand: str) -> _Key | None:
    names = (f"{brand}_ACCESS_KEY_ID", f"{brand}_SECRET_ACCESS_KEY")
    found = variables.together(*names, optional=f"{brand}_SESSION_TOKEN")
    if found is None:
        return None
    (identifier, secret, token), origin = found
    return _Key(identifier, secret, token, f"the keys in {origin}")


def _written_key(profile: dict[str, str], whose: str) -> _Key | None:
    identifier, secret = profile.get("aws_access_key_id"), profile.get("aws_secret_access_key")
    return _Key(identifier, secret, profile.get("aws_session_token", ""), whose) if identifier and secret else None


def _profile_key(name: str, profile: dict[str, str], *, of_amazon: bool) -> _Key | None:
    """Reads a profile's keys. For single sign-on, roles and a machine's own identity, it asks Amazon's tools."""
    whose, indirect = f"the keys of the AWS profile `{name}`", any(option in profile for option in _INDIRECT)
    if not indirect and ((key := _written_key(profile, whose)) or not of_amazon):
        return key
    chosen = ["--profile", name] if profile else []
    if exported := ask("aws", "configure", "export-credentials", "--format", "process", *chosen):
        found = json.loads(exported)
        expires = found.get("Expiration") and datetime.datetime.fromisoformat(found["Expiration"]).timestamp()
        return _Key(found["AccessKeyId"], found["SecretAccessKey"], found.get("SessionToken") or "", whose, expires)
    key = _botocore_key(name if profile else None, whose)
    if key is None and indirect:
        raise InputError(
            f"the AWS profile `{name}` gives no keys. Check it with `aws configure export-credentials`, which needs "
            "version 2 of the AWS CLI, and maybe `aws sso login` first."
        )
    return key


def _botocore_key(name: str | None, whose: str) -> _Key | None:
    import importlib

    try:
        session, errors = (importlib.import_module(f"botocore.{module}") for module in ("session", "exceptions"))
    except ImportError:
        return None
    try:
        found = session.Session(profile=name).get_credentials()
        frozen = found and found.get_frozen_credentials()
    except (errors.BotoCoreError, errors.ClientError):
        return None
    return _Key(frozen.access_key, frozen.secret_key, frozen.token or "", whose) if frozen else None


def _r2_key(variables: Variables) -> _Key | None:
    written = _section("~/.cloudflare/r2.credentials", "r2")
    return _variables_key(variables, "R2") or _written_key(written, "the keys in ~/.cloudflare/r2.credentials")


def _r2_endpoint(variables: Variables) -> str:
    account = variables.get("R2_ACCOUNT_ID", "CLOUDFLARE_ACCOUNT_ID")
    if not account and os.path.isfile(path := os.path.expanduser("~/.cloudflare/accountid")):
        with open(path) as file:
            account = file.read().strip()
    if not account:
        raise InputError("`r2://` needs your Cloudflare account. Set R2_ACCOUNT_ID, or give the bucket an `endpoint`.")
    return f"https://{account}.r2.cloudflarestorage.com"
