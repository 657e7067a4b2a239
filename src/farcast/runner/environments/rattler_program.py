"""A program that solves and installs a conda environment with rattler. Its request is JSON on standard input."""

from __future__ import annotations

import asyncio
import json
import os
import sys
import tempfile
import urllib.parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def settings_of(request: dict[str, Any]) -> dict[str, Any]:
    """The client's settings serve where the node has none."""
    import yaml

    settings: dict[str, Any] = {}
    for text in request["condarc"]:
        settings.update(yaml.safe_load(os.path.expandvars(text)) or {})
    for name in ("channel_alias", "channels", "ssl_verify"):
        if value := os.environ.get(f"CONDA_{name.upper()}"):
            settings[name] = value.split(",") if name == "channels" else value
    return settings or dict(request["lent"])


def channel_urls(names: list[str], settings: dict[str, Any]) -> list[str]:
    """`defaults` needs a licence from its owner, so conda-forge takes its place unless the settings name a mirror."""
    names = [*names, *([] if "nodefaults" in names else settings.get("channels") or ())]
    urls = []
    for name in [name for name in names if name != "nodefaults"] or ["conda-forge"]:
        for one in (settings.get("default_channels") or ["conda-forge"]) if name == "defaults" else [name]:
            base = (settings.get("custom_channels") or {}).get(one) or settings.get("channel_alias")
            mirrors = (settings.get("mirrored_channels") or {}).get(one)
            urls.append(mirrors[0] if mirrors else f"{base.rstrip('/')}/{one}" if base and "://" not in one else one)
    return list(dict.fromkeys(urls))


def without_logins(urls: list[str], file: Any) -> list[str]:
    """Moves them to rattler's file of logins, because it writes each package's address into the environment."""
    logins, bare = {}, []
    for url in urls:
        parts = urllib.parse.urlsplit(url)
        if parts.username:
            user, password = (urllib.parse.unquote(part or "") for part in (parts.username, parts.password))
            logins[parts.hostname] = {"BasicHTTP": {"username": user, "password": password}}
        bare.append(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
    if logins:
        file.write(json.dumps(logins).encode())
        file.flush()
        os.environ["RATTLER_AUTH_FILE"] = f"/dev/fd/{file.fileno()}"
    return bare


async def build(request: dict[str, Any], channels: list[str]) -> None:
    import rattler

    client = rattler.Client.authenticated_client()
    gateway = rattler.Gateway(cache_dir=os.path.join(request["cache"], "repodata"), client=client)
    if platform := request["platform"]:  # Only a check, for a machine whose drivers are not known yet.
        virtual = [
            rattler.GenericVirtualPackage(rattler.PackageName.unchecked(name), rattler.Version(version), "0")
            for name, version in (("__unix", "0"), ("__linux", "6.8"), ("__glibc", "2.39"), ("__cuda", "13.0"))
        ]
    else:
        virtual = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    records = await rattler.solve(
        channels,
        request["specs"],
        gateway=gateway,
        platforms=[platform, "noarch"] if platform else None,
        virtual_packages=virtual,
        constraints=request["constraints"],
        channel_priority=rattler.ChannelPriority.Strict if request["strict"] else rattler.ChannelPriority.Disabled,
    )
    if request["prefix"]:
        size = sum(record.size or 0 for record in records) / 1e6
        print(f"Installing {len(records)} conda packages ({size:.0f} MB)", file=sys.stderr, flush=True)
        packages = os.path.join(request["cache"], "packages")
        options = {"execute_link_scripts": True, "show_progress": False, "client": client}
        await rattler.install(records, request["prefix"], cache_dir=packages, **options)


def main() -> None:
    request = json.load(sys.stdin)
    sys.path.insert(0, request["packages"])
    try:
        settings = settings_of(request)
        if os.path.isfile(bundle := str(settings.get("ssl_verify"))):
            os.environ["SSL_CERT_FILE"] = bundle
        for scheme, proxy in ({} if request["relayed"] else settings.get("proxy_servers") or {}).items():
            os.environ[f"{scheme}_proxy"] = os.environ[f"{scheme.upper()}_PROXY"] = proxy
        with tempfile.TemporaryFile() as file:
            channels = without_logins(channel_urls(request["channels"], settings), file)
            request["strict"] = settings.get("channel_priority") == "strict" or len(channels) == 1
            asyncio.run(build(request, channels))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # rattler's threads may crash an interpreter that shuts down.


if __name__ == "__main__":
    main()
