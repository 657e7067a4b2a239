"""Azure Blob Storage."""

import time

from msgspec.structs import replace

from farcast.data.stores.chain import Access, Variables, ask
from farcast.model.errors import InputError

_HOW_TO_LOG_IN = "Run `az login`, or `farcast secrets set AZURE_STORAGE_KEY`"
_DELEGATION = 7 * 86400 - 3600
"""Seconds for which a user's signature is valid. Azure allows at most seven days."""


def access(location: str, endpoint: str | None, variables: Variables, *, look_up: bool, writing: bool) -> Access:
    """`location` is `CONTAINER/…`, `CONTAINER@ACCOUNT.HOST/…` or `ACCOUNT.HOST/CONTAINER/…`, maybe with a signature."""
    location, _, signature = location.partition("?")
    first, _, rest = location.partition("/")
    container, _, host = first.rpartition("@") if "." in first else (first, "", "")
    path = f"{container}/{rest}".strip("/")
    pairs = (variables.get("AZURE_STORAGE_CONNECTION_STRING") or "").split(";")
    connection = {name.strip().lower(): value for name, _, value in (pair.partition("=") for pair in pairs)}
    named = variables.get("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME")
    account = host.partition(".")[0] or connection.get("accountname") or named
    if connection.get("accountname", account) != account:
        connection = {}
    if not account:
        raise InputError(
            f"az://{path} names no storage account. Set AZURE_STORAGE_ACCOUNT, or write "
            f"https://ACCOUNT.blob.core.windows.net/{path}."
        )
    suffix = connection.get("endpointsuffix", "core.windows.net")
    server = (endpoint or connection.get("blobendpoint") or f"https://{account}.blob.{suffix}").rstrip("/")
    settings = {"type": "azureblob", "account": account, "endpoint": server, "no_check_container": "true"}
    signature = signature or connection.get("sharedaccesssignature") or variables.get("AZURE_STORAGE_SAS_TOKEN") or ""
    key = connection.get("accountkey") or variables.get("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY")
    anonymous = Access(path=path, settings=settings, how_to_log_in=_HOW_TO_LOG_IN)
    if not look_up:
        return anonymous

    def signed(signature: str, whose: str, expires: float | None = None) -> Access:
        rest = {name: value for name, value in settings.items() if name not in ("account", "endpoint")}
        hidden = {"sas_url": f"{server}/?{signature.lstrip('?')}"}
        return replace(anonymous, settings=rest, hidden=hidden, whose=whose, expires=expires)

    if signature:
        return signed(signature, "the terms of the shared access signature")
    if key:
        return replace(anonymous, hidden={"key": key}, whose=f"the key of the account {account}")
    if (client := variables.get("AZURE_CLIENT_ID")) and (secret := variables.get("AZURE_CLIENT_SECRET")):
        principal = {"client_id": client, "tenant": variables.get("AZURE_TENANT_ID") or ""}
        whose = f"the credentials of the service principal {client}"
        return replace(anonymous, settings=settings | principal, hidden={"client_secret": secret}, whose=whose)
    if signature := _signed_by_user(account, path.partition("/")[0], writing=writing):
        return signed(signature, "the credentials of `az login`", time.time() + _DELEGATION)
    return anonymous


def _signed_by_user(account: str, container: str, *, writing: bool) -> str:
    """Gets a signature for this one container, so that the login itself never leaves the client."""
    expiry = time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(time.time() + _DELEGATION))
    options = [f"--account-name={account}", f"--name={container}", f"--permissions={'racwdl' if writing else 'rl'}"]
    options += [f"--expiry={expiry}", "--as-user", "--auth-mode=login", "--output=tsv"]
    return (ask("az", "storage", "container", "generate-sas", *options) or "").strip()
