"""botocore's models. botocore itself holds a request to them, but for its enumerations, and skips unknown answers."""

import functools

import botocore.session

from lab.clouds.schemas import Violation, validate

_PLAIN = {"string": "string", "boolean": "boolean", "integer": "integer", "long": "integer"}


@functools.cache
def _service(name):
    return botocore.session.get_session().get_service_model(name.replace("servicequotas", "service-quotas"))


def check_form(service, form):
    """Of a request in EC2's query protocol."""
    top = _service(service).operation_model(form["Action"]).input_shape
    for key in form.keys() - {"Action", "Version"}:
        shape = top
        for part in key.split("."):
            if shape.type_name == "list":
                shape = shape.member
            elif not (shape := {_query_name(*one): one[1] for one in shape.members.items()}.get(part)):
                raise Violation(f"{form['Action']} has no parameter {key}")
        if getattr(shape, "enum", None) and form[key] not in shape.enum:
            raise Violation(f"{key} of {form['Action']} cannot be {form[key]}")


def check_xml(action, element, shape=None, *, prune=False):
    """Of an answer of EC2's. `prune` drops the unknown elements in place of refusing them."""
    if shape is None:
        shape = _service("ec2").operation_model(action).output_shape
    for child in list(element):
        tag = child.tag.rpartition("}")[2]
        if shape is not None and shape.type_name == "list":
            known = {shape.member.serialization.get("name", "item"): shape.member}
        else:
            known = {one.serialization.get("name", name): one for name, one in getattr(shape, "members", {}).items()}
        if tag in known:
            check_xml(action, child, known[tag], prune=prune)
        elif prune:
            element.remove(child)
        else:
            raise Violation(f"the answer of {action} has no element {tag}")
    if not prune and getattr(shape, "enum", None) and element.text and element.text not in shape.enum:
        raise Violation(f"{element.tag} in the answer of {action} cannot be {element.text}")


def check_json(service, action, request, status, answer):
    model = _service(service).operation_model(action)
    validate(request, _schema(model.input_shape), f"the request to {action}")
    if status == 200:
        validate(answer, _schema(model.output_shape), f"the answer of {action}")


def _query_name(name, shape):
    own = shape.serialization.get("name", name)
    return shape.serialization.get("queryName") or own[0].upper() + own[1:]


def _schema(shape):
    if shape.type_name == "structure":
        members = {name: _schema(one) for name, one in shape.members.items()}
        return {"properties": members, "required": shape.required_members, "additionalProperties": False}
    if getattr(shape, "enum", None):
        return {"enum": shape.enum}
    return {"type": _PLAIN[shape.type_name]} if shape.type_name in _PLAIN else {}
