"""Azure Blob Storage."""

import time

from farcast.data.stores.chain import Access, Variables, ask
from farcast.model.errors import InputError

_DELEGATION = 7 * 86400 - 3600
"""Azure signs for a user for at most seven days."""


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
    hidden, whose, expires = {}, None, None
    if not look_up:
        pass
    elif key and not signature:
        hidden, whose = {"key": key}, f"the key of the account {account}"
    elif not signature and (client := variables.get("AZURE_CLIENT_ID")) and variables.get("AZURE_CLIENT_SECRET"):
        settings |= {"client_id": client, "tenant": variables.get("AZURE_TENANT_ID") or ""}
        hidden = {"client_secret": variables.get("AZURE_CLIENT_SECRET") or ""}
        whose = f"the credentials of the service principal {client}"
    else:
        whose = "the terms of the shared access signature" if signature else None
        if not signature and (signature := _signed_by_user(account, path.partition("/")[0], writing=writing)):
            whose, expires = "the credentials of `az login`", time.time() + _DELEGATION
        if signature:
            del settings["account"], settings["endpoint"]
            hidden = {"sas_url": f"{server}/?{signature.lstrip('?')}"}
    return Access(
        path=path,
        settings=settings,
        hidden=hidden,
        whose=whose,
        expires=expires,
        how_to_log_in="Run `az login`, or `farcast secrets set AZURE_STORAGE_KEY`",
    )


def _signed_by_user(account: str, container: str, *, writing: bool) -> str:
    """Gets a signature for this one container, so that the login itself never leaves the client."""
    expiry = time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(time.time() + _DELEGATION))
    options = [f"--account-name={account}", f"--name={container}", f"--permissions={'racwdl' if writing else 'rl'}"]
    options += [f"--expiry={expiry}", "--as-user", "--auth-mode=login", "--output=tsv"]
    return (ask("az", "storage", "container", "generate-sas", *options) or "").strip()
