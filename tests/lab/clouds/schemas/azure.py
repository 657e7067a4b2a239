"""Azure's paths, versions and models, from the `azure-mgmt-*` packages, which are generated from its specifications."""

import functools
import importlib
import importlib.util
import re
import sys
import types
from pathlib import Path

from lab.clouds.schemas import Operation, Violation, find

_OPERATIONS = {
    "resource.subscriptions.v2022_12_01": {
        "subscriptions_get": "Subscription",
        "subscriptions_list_locations": "LocationListResult",
    },
    "resource.resources.v2021_04_01": {
        "resource_groups_create_or_update": "ResourceGroup",
        "resource_groups_get": "ResourceGroup",
        "resource_groups_delete": None,
        "resource_groups_list": "ResourceGroupListResult",
        "providers_register": "Provider",
        "providers_get": "Provider",
    },
    "authorization.v2022_04_01": {
        "role_assignments_create": ("RoleAssignmentCreateParameters", "RoleAssignment"),
        "permissions_list_for_resource_group": "PermissionGetResult",
    },
    "msi.v2024_11_30": {"user_assigned_identities_create_or_update": "Identity"},
    "devtestlabs": {"global_schedules_create_or_update": "Schedule", "global_schedules_delete": None},
    "compute.v2024_03_02": {"disks_create_or_update": "Disk", "disks_get": "Disk"},
    "compute.v2024_07_01": {
        "usage_list": "ListUsagesResult",
        "availability_sets_create_or_update": "AvailabilitySet",
        "virtual_machines_create_or_update": "VirtualMachine",
        "virtual_machines_list": "VirtualMachineListResult",
        "virtual_machines_instance_view": "VirtualMachineInstanceView",
        **dict.fromkeys(("virtual_machines_deallocate", "virtual_machines_start", "virtual_machines_delete")),
    },
    "network": {
        "virtual_networks_create_or_update": "VirtualNetwork",
        "virtual_networks_get": "VirtualNetwork",
        "network_security_groups_create_or_update": "NetworkSecurityGroup",
        "network_security_groups_get": "NetworkSecurityGroup",
        "public_ip_addresses_list": "PublicIPAddressListResult",
        "network_interfaces_list": "NetworkInterfaceListResult",
    },
}
"""By package, each operation's model. A PUT takes the one that it answers with, unless there are two."""
_PLAIN = {
    "str": "string",
    "iso-8601": "string",
    "int": "integer",
    "long": "integer",
    "float": "number",
    "bool": "boolean",
}
_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"required": ["code", "message"]}}}


def operation(method, path):
    package, name, version, parameters = find(_templates(), method, path)
    models = _OPERATIONS[package][name]
    request, answer = (_schema(package, one) for one in (models if isinstance(models, tuple) else (models, models)))
    parameters = {one: {} for one in (*parameters, "$skiptoken")} | {"api-version": {"const": version}}
    return Operation(name, request if method == "PUT" else None, {"2XX": answer, "4XX": _ERROR}, parameters)


@functools.cache
def _templates():
    """Reads the request builders as text, because importing them takes many seconds."""
    rows, top = [], _top()
    for package, names in _OPERATIONS.items():
        files = {path.stem: path for path in top.joinpath(*package.split("."), "operations").glob("_*operations.py")}
        for name in names:
            stem = next((stem for stem in files if name.startswith(stem[1:].removesuffix("operations") or " ")), None)
            builder = name.removeprefix(stem[1:].removesuffix("operations")) if stem else name
            source = _text(files[stem or "_operations"]).partition(f"\ndef build_{builder}_request(")[2]
            source, _, rest = source.partition("return HttpRequest(method=")
            template = re.search(r'"template_url",\s+"([^"]+)"', source)[1].replace("{scope}", "subscriptions/{}/{}/{}")
            # The same list is served for a subscription, though the package has no operation for that.
            if name == "permissions_list_for_resource_group":
                template = template.replace("/resourcegroups/{resourceGroupName}", "")
            version = re.search(r'"api-version", "([^"]+)"', source)[1]
            parameters = re.findall(r'_params\["([^"]+)"\]', source)
            rows.append((rest.split('"')[1], template, (package, name, version, parameters)))
    return rows


def _top():
    return Path(next(iter(importlib.util.find_spec("azure.mgmt").submodule_search_locations)))


_text = functools.cache(Path.read_text)


@functools.cache
def _schema(package, name):
    if name is None:
        return None
    models, definitions = _models(package), {}

    def of_type(kind):
        if kind[0] == "[":
            return {"type": "array", "items": of_type(kind[1:-1])}
        if kind[0] == "{":
            return {"type": "object", "additionalProperties": of_type(kind[1:-1])}
        if not hasattr(getattr(models, kind, None), "_attribute_map"):
            return {"type": _PLAIN[kind]} if kind in _PLAIN else {}
        if kind not in definitions:
            definitions[kind] = _object()
            fill(definitions[kind], getattr(models, kind))
        return {"$ref": f"#/$defs/{kind}"}

    def fill(schema, model):
        for field, entry in model._attribute_map.items():
            holder, (*outer, key) = schema, entry["key"].split(".")
            for part in outer:
                holder = holder["properties"].setdefault(part, _object())
            holder["properties"][key] = of_type(entry["type"])
            enum = re.search(rf":vartype {field}: str or\s+~[\w.]+\.(\w+)", model.__doc__)
            if enum and field != "vm_size":  # Its own text says that this list is no longer kept up.
                holder["properties"][key] = {"enum": [one.value for one in getattr(models, enum[1])]}
            if model._validation.get(field, {}).get("required"):
                holder["required"].append(key)

    if not hasattr(models, name):
        raise Violation(f"{package} has no model {name}")
    return of_type(name) | {"$defs": definitions}


@functools.cache
def _models(package):
    """Imports them without the packages above them, which would import every operation."""
    top = _top()
    parts = package.split(".")
    for count in range(1, len(parts) + 1):
        bare = types.ModuleType(name := ".".join(["azure.mgmt", *parts[:count]]))
        bare.__path__ = [str(top.joinpath(*parts[:count]))]
        sys.modules.setdefault(name, bare)
    return importlib.import_module(f"azure.mgmt.{package}.models")


def _object():
    return {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
