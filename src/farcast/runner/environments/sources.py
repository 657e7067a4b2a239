"""Decides where a build gets its packages, and tells uv, pip and conda.

The job's own files come first, then the node's settings, then the client's, and then each tool's default.
"""

from __future__ import annotations

import os
import re

from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared import indexes
from farcast.runner.shared.files import read_file, replace_file
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import urllib.request
    from collections.abc import Mapping

    from farcast.runner.environments.commands import BuildContext
    from farcast.runner.protocol.environments import IndexSettings

_TIMEOUT = 15
_PROBE_TIMEOUT = 4
"""Seconds within which an index that can be reached answers."""
_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_NO_CLIENT: IndexSettings = {"default": None, "pip": {}, "conda": {}, "certificates": None}


class Sources:
    def __init__(self, context: BuildContext, client: IndexSettings | None, proxy: str | None = None) -> None:
        """With `proxy`, all traffic goes through the client, whose settings then come before the node's."""
        self._context = context
        self._env = env = context.on_node().env
        self.client = client or _NO_CLIENT
        self.proxy = proxy
        try:
            self._of_uv = indexes.uv_settings(env)
            own = {**indexes.pip_settings(env), **self._of_uv}
        except ValueError as error:
            raise NodeError(f"{error}. Mend the file") from None
        self.settings = own
        self.uses_client_settings = False
        """The client's settings are in use."""
        self.use_client_settings(bool(proxy) or not own.keys() & set(indexes.PLACES))

    def use_client_settings(self, is_wanted: bool) -> None:
        if is_wanted and self.client["pip"]:
            self.uses_client_settings = True
            self.settings = {name: value for name, value in self.settings.items() if name not in indexes.PLACES}
            self.settings.update(self.client["pip"])

    def index_urls(self, asked: Mapping[str, str] | None = None) -> list[str]:
        """Returns the indexes, the main one first. `asked` are a requirements file's own options."""
        settings = self._with(asked)
        urls = [settings.get("index-url") or self.client["default"] or "", *settings.get("extra-index-url", "").split()]
        return [] if "no-index" in settings else list(filter(_exists, urls))

    def link_pages(self, asked: Mapping[str, str] | None = None) -> list[str]:
        return list(filter(_exists, self._with(asked).get("find-links", "").split()))

    def for_uv(self, asked: Mapping[str, str] | None = None) -> dict[str, str]:
        """uv does not read pip's settings, so it gets them as variables."""
        settings = self._with(asked)
        extra = " ".join(filter(_exists, settings.get("extra-index-url", "").split()))
        variables = {
            "UV_FIND_LINKS": ",".join(self.link_pages(asked)),
            "UV_INSECURE_HOST": settings.get("trusted-host"),
            "UV_CONSTRAINT": None if self._context.image else settings.get("constraint"),
            "UV_HTTP_TIMEOUT": settings.get("timeout", settings.get("default-timeout", "")).partition(".")[0],
            "UV_INDEX_STRATEGY": extra and not self._of_uv and "unsafe-best-match",  # That is what pip does.
        }
        found = {name: value for name, value in variables.items() if value and name not in self._env}
        if (
            self._context.image
            or self.uses_client_settings
            or not self._of_uv
            or (asked and asked.keys() & set(indexes.PLACES))
        ):
            main = "UV_DEFAULT_INDEX" if "UV_DEFAULT_INDEX" in self._env else "UV_INDEX_URL"
            places = {main: settings.get("index-url"), "UV_EXTRA_INDEX_URL": extra}
            found.update((name, value) for name, value in places.items() if value)
        return found

    def for_scripts(self) -> dict[str, str]:
        """Returns the settings that a script's own pip, uv and conda cannot find by themselves."""
        found: dict[str, str | None] = {**self.for_uv()}
        if self.uses_client_settings or self._context.image or self._of_uv:
            for name in ("index-url", "extra-index-url", "trusted-host", "proxy"):
                found["PIP_" + name.upper().replace("-", "_")] = self.settings.get(name)
            found["PIP_CERT"] = self._certificates()
        if "cert" in self.settings or (self.uses_client_settings and self.client["certificates"]):
            found["FARCAST_CERTIFICATES"] = self._certificates()
        found["FARCAST_PROXY"] = self.settings.get("proxy")
        if self._context.image or not indexes.condarc_texts(self._env):
            lent = self.client["conda"]
            found.update(
                CONDA_CHANNEL_ALIAS=lent.get("channel_alias"), CONDA_CHANNELS=",".join(lent.get("channels", ()))
            )
        return {name: value for name, value in found.items() if value}

    def for_network(self) -> dict[str, str]:
        """Returns the proxy and the certificates, as the variables that uv, rattler and git all read."""
        found = {}
        if proxy := self.proxy or self.settings.get("proxy"):
            for name in ("http_proxy", "https_proxy", "all_proxy"):
                found[name] = found[name.upper()] = proxy
        if self.proxy:
            found["no_proxy"] = found["NO_PROXY"] = ""
        if bundle := self._certificates() or self._system_certificates():
            found["SSL_CERT_FILE"] = bundle
        if "client-cert" in self.settings and not self._context.image:
            found["SSL_CLIENT_CERT"] = os.path.expanduser(self.settings["client-cert"])
        return found

    def can_reach(self, url: str) -> bool:
        """Any answer will do, since even a refusal has come from the index. A proxy's refusal has not."""
        import urllib.error

        try:
            self.open(url, method="HEAD", timeout=_PROBE_TIMEOUT).close()
        except urllib.error.HTTPError as error:
            return error.code not in (403, 407, 502, 503, 504)
        except (OSError, ValueError):
            return not url.startswith("http")
        return True

    def open(self, url: str, *, method: str = "GET", timeout: float = _TIMEOUT) -> urllib.request._UrlopenRet:
        """Makes a request as pip would. A login is not passed on in a redirect."""
        import base64
        import ssl
        import urllib.parse
        import urllib.request

        parts = urllib.parse.urlsplit(url)
        network = {**self._env, **self.for_network()}
        context = ssl.create_default_context(cafile=network.get("SSL_CERT_FILE")) if parts.scheme == "https" else None
        trusted = self.settings.get("trusted-host", "").split()
        if context and (parts.hostname in trusted or parts.netloc.rpartition("@")[2] in trusted):
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if context and "SSL_CLIENT_CERT" in network:
            context.load_cert_chain(network["SSL_CLIENT_CERT"])
        proxies = {
            name: network.get(f"{name}_proxy", network.get(f"{name.upper()}_PROXY")) for name in ("http", "https")
        }
        exempt = {"no": network.get("no_proxy", network.get("NO_PROXY", ""))}
        if urllib.request.proxy_bypass_environment(parts.hostname or "", exempt):  # type: ignore[attr-defined]
            proxies = {}
        request = urllib.request.Request(indexes.LOGIN.sub("", url).replace("://@", "://"), method=method)
        request.add_header("Accept", "text/html, */*")
        request.add_header("Accept-Encoding", "gzip")
        if login := self._login(parts.netloc):
            request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(login.encode()).decode())
        proxying = urllib.request.ProxyHandler({scheme: proxy for scheme, proxy in proxies.items() if proxy})
        opener = urllib.request.build_opener(proxying, urllib.request.HTTPSHandler(context=context))
        return opener.open(request, timeout=timeout)

    def _login(self, netloc: str) -> str | None:
        """Returns `user:password` from the address, else from `.netrc`."""
        import netrc
        import urllib.parse

        login, _, host = netloc.rpartition("@")
        if login:
            return urllib.parse.unquote(login if ":" in login else login + ":")
        try:
            found = netrc.netrc(self._env.get("NETRC")).authenticators(host.partition(":")[0])
        except (OSError, netrc.NetrcParseError):
            return None
        return f"{found[0]}:{found[2]}" if found else None

    def _with(self, asked: Mapping[str, str] | None) -> dict[str, str]:
        """As in pip, a file's `--index-url` replaces all indexes, and its other options add to them."""
        settings = dict(self.settings)
        if asked and "index-url" in asked:
            settings.pop("extra-index-url", None)
        for name, value in (asked or {}).items():
            settings[name] = value if name == "index-url" else f"{settings.get(name, '')} {value}".strip()
        return settings

    def _certificates(self) -> str | None:
        """Returns a bundle that somebody has chosen."""
        if (self.uses_client_settings or self.proxy) and (lent := self.client["certificates"]):
            return self._stored(lent.encode() + b"\n" + (read_file(self._system_certificates() or os.devnull) or b""))
        own = self.settings.get("cert") or next(filter(None, map(self._env.get, _BUNDLES)), None)
        return self._visible(os.path.expanduser(own)) if own and os.path.isfile(os.path.expanduser(own)) else None

    def _system_certificates(self) -> str | None:
        """uv would use only its own list, which lacks a site's authority."""
        bundles = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")
        return next((self._visible(path) for path in bundles if os.path.isfile(path)), None)

    def _visible(self, path: str) -> str:
        return self._stored(read_file(path) or b"") if self._context.image else path

    def _stored(self, data: bytes) -> str:
        path = os.path.join(self._context.cache.folder("notes"), f"{digest_of(data)[:12]}.pem")
        if not os.path.exists(path):
            replace_file(path, data)
            os.chmod(path, 0o644)
        return path


def _exists(url: str) -> bool:
    """pip passes over a local folder that is missing, where uv would fail."""
    return bool(re.match(r"https?://|\$", url)) or os.path.exists(re.sub(r"^file://", "", url))
