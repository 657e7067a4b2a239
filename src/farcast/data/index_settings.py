"""The client's own settings for package indexes, which it lends to nodes that have none."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from farcast.model.errors import InputError
from farcast.runner.shared import indexes
from farcast.runner.shared.files import private_folder, read_file, replace_file

if TYPE_CHECKING:
    from farcast.runner.protocol.environments import IndexSettings

_CONDA_KEYS = (
    "channels",
    "channel_alias",
    "default_channels",
    "custom_channels",
    "mirrored_channels",
    "channel_priority",
)
_ASK_PIP = (
    "import glob, sys, sysconfig\n"
    "sys.path += glob.glob(sysconfig.get_path('stdlib') + '/ensurepip/_bundled/pip-*.whl')\n"
    "sys.path += glob.glob('/usr/share/python-wheels/pip-*.whl')\n"
    "from pip._internal.models.index import PyPI\n"
    "print(PyPI.simple_url)"
)
_SYSTEM_BUNDLES = ("/etc/ssl/", "/etc/pki/")


def of_client(home: str, variables: Mapping[str, str]) -> "IndexSettings":
    """The job's own `variables` win. This machine's paths and its proxy are left out, as no node can use them."""
    own = {name: value for name, value in variables.items() if name.startswith(("PIP_", "UV_"))}
    try:
        settings = indexes.pip_settings(os.environ | own) | indexes.uv_settings(os.environ | own)
    except ValueError as error:
        raise InputError(f"{error}. Mend the file.") from None
    remote = {name: " ".join(re.findall(r"https?://\S+", settings.get(name, ""))) for name in indexes.PLACES}
    pip = {name: value for name, value in remote.items() if value}
    if pip and "trusted-host" in settings:
        pip["trusted-host"] = settings["trusted-host"]
    bundle = settings.get("cert") or os.environ.get("SSL_CERT_FILE") or os.environ.get("REQUESTS_CA_BUNDLE")
    is_lent = bundle and (pip or not bundle.startswith(_SYSTEM_BUNDLES))
    certificates = read_file(os.path.expanduser(bundle)) if bundle and is_lent else None
    return {
        "default": _default_index(home),
        "pip": pip,
        "conda": _conda_settings(),
        "certificates": certificates.decode(errors="replace") if certificates else None,
    }


def _conda_settings() -> dict[str, Any]:
    import yaml

    found: dict[str, Any] = {}
    for text in indexes.condarc_texts(os.environ):
        try:
            settings = yaml.load(os.path.expandvars(text), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        except yaml.YAMLError as error:
            raise InputError(f"your .condarc is not valid YAML: {' '.join(str(error).split())}. Mend it.") from None
        found |= {key: settings[key] for key in _CONDA_KEYS if isinstance(settings, dict) and key in settings}
    return found


def _default_index(home: str) -> str | None:
    """A node without pip needs this to fetch uv. It is pip's own default, asked once."""
    path = os.path.join(home, "tools", "default-index")
    if (known := read_file(path)) is None:
        import subprocess
        import sys

        known = subprocess.run([sys.executable, "-c", _ASK_PIP], capture_output=True, check=False).stdout.strip()
        private_folder(os.path.dirname(path))
        replace_file(path, known)
    return known.decode() or None
