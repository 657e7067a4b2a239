"""Folds a choice of machines into one `resources`."""

from typing import Any

from farcast.formats.writer import tidy
from farcast.model.resources import Gpus, Machine, Resources


def covering(machines: list[Machine], *, ordered: bool) -> dict[str, Any]:
    """Returns the requirements that all of `machines` share, with `any_of` only if those would allow other machines.

    A target that ignores `any_of` then still sees what the job needs.
    """
    machines = [machine for index, machine in enumerate(machines) if machine not in machines[:index]]
    if not machines:
        return {}
    values, lossless = _loosest(machines)
    if len(machines) > 1 and (ordered or not lossless):
        values |= {"any_of": tuple(machines), "ordered": ordered}
    elif len({machine.spot for machine in machines}) > 1:
        values |= {"spot": True, "spot_fallback": True}
    data: dict[str, Any] = tidy(Resources(**values), Resources)
    return data


def _loosest(choices: list[Any]) -> tuple[dict[str, Any], bool]:
    """Returns the fields that every choice meets, and whether nothing of the choices is lost in them."""
    values: dict[str, Any] = {}
    differences = []
    for name in choices[0].__struct_fields__:
        given = [getattr(choice, name) for choice in choices]
        if all(value == given[0] for value in given):
            values[name] = given[0]
        elif all(value and isinstance(value, tuple) for value in given):
            values[name] = tuple(dict.fromkeys(item for value in given for item in value))
            differences.append(True)
        elif all(isinstance(value, Gpus) for value in given):
            fields, lossless = _loosest(given)
            values[name] = Gpus(**fields)
            differences.append(lossless)
        else:
            if all(type(value) in (int, float) for value in given):
                values[name] = max(given) if name == "max_price" else min(given)
            differences.append(name == "spot")
    return values, differences == [True]
