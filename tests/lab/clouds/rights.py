"""The policies of the manual, which the stand-ins hold every call to."""

import functools
import json

import pages


@functools.cache
def granted():
    aws, azure, gcp, timer = map(json.loads, pages.blocks("docs/cloud-rights.md", "json"))
    return {
        "aws": {action for statement in aws["Statement"] for action in statement["Action"]},
        "azure": set(azure["Actions"]),
        "gcp": set(gcp["includedPermissions"]),
        "gcp timer": set(timer["includedPermissions"]),
    }
