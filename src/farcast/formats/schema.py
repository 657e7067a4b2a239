"""The JSON Schema of the native job file, short forms included, for editors."""

from typing import Any, Literal

from farcast.formats.shapes import Shape, fields_of, is_struct, shape_of
from farcast.model.job import Job
from farcast.model.pipeline import StepKeys

_SCALAR = ["string", "number", "boolean"]
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "le": "maximum", "pattern": "pattern"}


def job_schema() -> dict[str, Any]:
    """A pipeline has `steps`, and then `run` may be with the defaults or with each step."""
    job, own = _struct(Job), _struct(StepKeys)["properties"]
    own["reuse"]["anyOf"].append({"type": "boolean"})
    shared = {key: {"$ref": f"#/properties/{key}"} for key in (*job["properties"], *own)}
    step = {"anyOf": [job | {"properties": shared, "required": []}, {"type": ["string", "null"]}]}
    steps = {"description": "Makes the file a pipeline.", "type": "object", "additionalProperties": step}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Farcast job",
        **job,
        "properties": job["properties"] | own | {"steps": steps},
        "required": [],
        "anyOf": [{"required": job["required"]}, {"required": ["steps"]}],
        "dependentRequired": {key: ["steps"] for key in own},
    }


def _schema(annotation: Any, *, nullable: bool = False) -> dict[str, Any]:
    shape = shape_of(annotation)
    forms = _forms(shape)
    if (nullable or shape.optional) and forms != [{}]:
        forms.append({"type": "null"})
    described = {"description": shape.rules["description"]} if "description" in shape.rules else {}
    return described | (forms[0] if len(forms) == 1 else {"anyOf": forms})


def _forms(shape: Shape) -> list[dict[str, Any]]:
    bounds = {keyword: shape.rules[rule] for rule, keyword in _BOUNDS.items() if rule in shape.rules}
    if shape.kind is Any:
        return [{}]
    if shape.kind is Literal:
        return [{"enum": list(shape.arguments)}]
    if is_struct(shape.kind):
        return [_struct(shape.kind), *_short_forms(shape.kind)]
    if shape.kind is tuple:
        item = _schema(shape.arguments[0])
        return [{"type": "array", "items": item}, item]
    if shape.kind is dict:
        names, values = shape.arguments
        value = _schema(values, nullable=values is str)
        return [{"type": "object", "propertyNames": _schema(names), "additionalProperties": value}]
    if "unit" in shape.rules:
        return [{"type": ["number", "string"], **bounds}]
    kinds = {str: _SCALAR, int: "integer", float: "number", bool: "boolean"}
    return [{"type": kinds[shape.kind], **bounds}]


def _struct(struct: Any) -> dict[str, Any]:
    fields = fields_of(struct)
    return {
        "type": "object",
        "properties": {key: _schema(field.annotation, nullable=not field.required) for key, field in fields.items()},
        "required": [key for key, field in fields.items() if field.required],
        "additionalProperties": False,
    }


def _short_forms(struct: Any) -> list[dict[str, Any]]:
    short_form = getattr(struct, "short_form", None)
    if short_form == "gpus":
        return [{"type": ["string", "integer"]}, {"type": "array", "items": {"type": _SCALAR}}]
    return [_schema(fields_of(struct)[short_form].annotation)] if short_form else []
