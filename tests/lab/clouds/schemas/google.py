"""Google's discovery documents, from `google-api-python-client`."""

import functools
import importlib.util
import json
from pathlib import Path

from lab.clouds.schemas import Operation, find

_SERVICES = ("compute.v1", "tpu.v2", "serviceusage.v1", "cloudresourcemanager.v1")
_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"required": ["code", "message", "status"]}}}


def operation(method, path):
    found, schemas, common = find(_templates(), method, path)
    request, answer = (
        {"$defs": schemas} | _converted(found[key]) if key in found else None for key in ("request", "response")
    )
    parameters = {
        name: one for name, one in (common | found.get("parameters", {})).items() if one["location"] == "query"
    }
    converted = {name: _converted(one) for name, one in parameters.items()}
    return Operation(found["id"], request, {"200": answer, "4XX": _ERROR}, converted)


@functools.cache
def _templates():
    folder, rows = Path(importlib.util.find_spec("googleapiclient").origin).parent / "discovery_cache/documents", []
    for service in _SERVICES:
        document = json.loads((folder / f"{service}.json").read_text())
        schemas = {name: _converted(one) for name, one in document["schemas"].items()}
        for one in _methods(document):
            path = document["servicePath"] + one.get("flatPath", one["path"])
            rows.append((one["httpMethod"], path, (one, schemas, document["parameters"])))
    return rows


def _methods(resource):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from _methods(inner)


def _converted(node):
    if "$ref" in node:
        return {"$ref": f"#/$defs/{node['$ref']}"}
    schema = {key: node[key] for key in ("type", "enum") if node.get(key, "any") != "any"}
    if node.get("format") in ("int64", "uint64"):
        schema["pattern"] = r"^-?\d+$"
    elif "pattern" in node:
        schema["pattern"] = f"^(?:{node['pattern']})$"
    if "items" in node:
        schema["items"] = _converted(node["items"])
    if node["type"] == "object":
        schema["properties"] = {name: _converted(one) for name, one in node.get("properties", {}).items()}
        schema["additionalProperties"] = "additionalProperties" in node and _converted(node["additionalProperties"])
    return schema
