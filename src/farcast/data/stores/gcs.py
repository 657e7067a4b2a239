"""Google Cloud Storage."""

import json
import os

from farcast.data.stores.chain import Access, Variables
from farcast.model.errors import InputError

_KEY = "GOOGLE_APPLICATION_CREDENTIALS"


def access(path: str, endpoint: str | None, variables: Variables, *, look_up: bool) -> Access:
    # Without `bucket_policy_only`, rclone sets an ACL on each object, which most buckets refuse.
    settings = {"type": "gcs", "bucket_policy_only": "true", "no_check_bucket": "true"}
    emulator = variables.get("STORAGE_EMULATOR_HOST")
    if server := endpoint or emulator:
        server = server if "://" in server else f"http://{server}"
        settings["endpoint"] = server.rstrip("/").removesuffix("/storage/v1") + "/storage/v1/"
    text, whose = _key(variables) if look_up and not emulator else (None, None)
    key = json.loads(text or "{}")
    named = variables.get("GOOGLE_CLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT")
    if project := named or key.get("project_id") or key.get("quota_project_id"):
        settings["project_number"] = project
    if text or look_up:
        settings["env_auth" if text else "anonymous"] = "true"
    return Access(
        path=path,
        settings=settings,
        key_file=text,
        whose=f"the credentials of {key['client_email']}" if "client_email" in key else whose,
        how_to_log_in=f"Run `gcloud auth application-default login`, or `farcast secrets set {_KEY} < KEY.json`",
    )


def _key(variables: Variables) -> tuple[str | None, str | None]:
    """Returns the key's JSON and a description. The variable holds either a key file's path or its content."""
    given = variables.get(_KEY)
    default = os.path.join(
        variables.get("CLOUDSDK_CONFIG") or "~/.config/gcloud", "application_default_credentials.json"
    )
    is_text = bool(given and given.lstrip().startswith("{"))
    origin = _KEY if is_text else os.path.expanduser(given or default)
    if not given and not os.path.exists(origin):
        return None, None
    try:
        if is_text:
            text = given or ""
        else:
            with open(origin, encoding="utf-8-sig") as file:
                text = file.read()
        json.loads(text)["type"]
    except OSError as error:
        raise InputError(f"cannot read the key file that {_KEY} names: {error.strerror}. Fix the path.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{origin} is no key file of Google Cloud. Download the key again, as JSON.") from None
    return text, f"the credentials in {origin}"
