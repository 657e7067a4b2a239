"""The vendors' published schemas. Each module finds a request's operation, and raises Violation if it has none."""

from typing import NamedTuple

import jsonschema


class Violation(Exception):
    pass


class Operation(NamedTuple):
    name: str
    request: dict | None
    """The JSON Schema of its body, if it has one."""
    answers: dict
    """By status, or `2XX` or `default`: the JSON Schema of the body, or None if there is none."""
    parameters: dict
    """The JSON Schema of each parameter of its query."""

    def check_request(self, query, body):
        for name, text in query.items():
            if name not in self.parameters:
                raise Violation(f"{self.name} has no parameter {name}")
            validate(_parsed(text, self.parameters[name]), self.parameters[name], f"{name} of {self.name}")
        if self.request is None and body:
            raise Violation(f"{self.name} takes no body")
        if self.request is not None:
            validate(body or {}, self.request, f"the request to {self.name}")

    def check_answer(self, status, body):
        known = [key for key in (str(status), f"{status // 100}XX", "default") if key in self.answers]
        if not known or (self.answers[known[0]] is None and body is not None):
            raise Violation(f"{self.name} does not answer {status} with {body}")
        if body is not None:
            validate(body, self.answers[known[0]], f"the answer of {self.name}")


def validate(value, schema, what):
    if error := jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(schema).iter_errors(value)):
        raise Violation(f"{what}, at {error.json_path}: {error.message[:300]}")


def find(templates, method, path):
    """`templates` has a method, a path and a value in each row. Returns the value of the most literal one that fits."""

    def parts(text):
        return text.strip("/").replace(":", "/:/").split("/")

    given, fitting = parts(path), []
    for known, template, value in templates:
        if known == method and len(wanted := parts(template)) == len(given):
            literal = [(one, other) for one, other in zip(wanted, given, strict=True) if not one.startswith("{")]
            if all(one.lower() == other.lower() for one, other in literal):
                fitting.append((len(literal), value))
    if not fitting:
        raise Violation(f"the API has no {method} {path}")
    return max(fitting, key=lambda pair: pair[0])[1]


def _parsed(text, schema):
    match schema.get("type"):
        case "array":
            return text.split(",")
        case "integer" if text.isdigit():
            return int(text)
        case "boolean":
            return {"true": True, "false": False}.get(text, text)
    return text
