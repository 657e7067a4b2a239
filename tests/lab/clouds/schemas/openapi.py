"""Lambda's and RunPod's OpenAPI files, read in place in ../shared/vendors."""

import functools
import json

from lab import CHECKOUT
from lab.clouds.schemas import Operation, find

VENDORS = CHECKOUT.parent / "shared/vendors"


@functools.cache
def load(name):
    """None without ../shared."""
    path = VENDORS / f"{name}.openapi.json"
    return OpenApi(json.loads(path.read_text())) if path.exists() else None


class OpenApi:
    def __init__(self, document):
        self._document = document
        self._templates = [
            (method.upper(), path, one)
            for path, methods in document["paths"].items()
            for method, one in methods.items()
            if method != "parameters"
        ]

    def operation(self, method, path):
        found = find(self._templates, method, path)
        parameters = [self._followed(one) for one in found.get("parameters", ())]
        return Operation(
            found["operationId"],
            self._body(found.get("requestBody", {})),
            {status: self._body(answer) for status, answer in found["responses"].items()},
            {one["name"]: self._closed(one["schema"]) for one in parameters if one["in"] == "query"},
        )

    def _body(self, holder):
        contents = list(self._followed(holder).get("content", {}).values())
        return self._closed(contents[0]["schema"]) if contents else None

    def _followed(self, node):
        if "$ref" not in node:
            return node
        _, _, kind, name = node["$ref"].split("/")
        return self._followed(self._document["components"][kind][name]) | {k: v for k, v in node.items() if k != "$ref"}

    def _closed(self, schema, *, is_part=False):
        """Without references, and refusing unknown fields. One part of an `allOf` does not know the others' fields."""
        schema = dict(self._followed(schema))
        if "properties" in schema:
            schema["properties"] = {name: self._closed(one) for name, one in schema["properties"].items()}
        for key in ("items", "additionalProperties"):
            if isinstance(schema.get(key), dict):
                schema[key] = self._closed(schema[key])
        for key in ("allOf", "anyOf", "oneOf"):
            if key in schema:
                is_shared = key == "allOf" or is_part or "properties" in schema or "allOf" in schema
                schema[key] = [self._closed(one, is_part=is_shared) for one in schema[key]]
        if not is_part and ("properties" in schema or "allOf" in schema):
            schema.setdefault("unevaluatedProperties", False)
        return schema
