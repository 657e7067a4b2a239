"""Reads a dstack task, service or dev environment."""

import re
import shlex
from typing import Literal

from farcast.formats.dstack import kinds
from farcast.formats.dstack.code import add_code
from farcast.formats.dstack.resources import machine_of
from farcast.formats.source import Draft, Section, Source
from farcast.formats.tree import Node, tree_of
from farcast.model.errors import suggest
from farcast.model.fields import Count

_OTHER_TYPES = ("fleet", "gateway", "volume", "preset")
_TYPES = ("task", kinds.SERVICE, kinds.DEV_ENVIRONMENT)
_OWN_COMMAND = 'eval "${FARCAST_IMAGE_COMMAND:?the image has no command of its own. Add commands}"\n'
_EXPRESSION = re.compile(r"(?<!\$)\$\{\{\s*(\w+)\.([\w.]+)\s*\}\}")
_ADDRESS = re.compile(r"(?<!\$)\$\{\{\s*groups\[(\d{1,6})\]\.nodes\[(\d{1,6})\]\.IP_ADDRESS\s*\}\}")
_VARIABLES = {
    "DSTACK_RUN_NAME": "{FARCAST_JOB_NAME}",
    "DSTACK_RUN_ID": "{FARCAST_JOB_ID}",
    "DSTACK_JOB_ID": "{FARCAST_JOB_ID}",
    "DSTACK_NODE_RANK": "{FARCAST_NODE_RANK}",
    "DSTACK_NODES_NUM": "{FARCAST_NUM_NODES}",
    "DSTACK_NODES_IPS": "{FARCAST_NODE_IPS}",
    "DSTACK_MASTER_NODE_IP": "{MASTER_ADDR}",
    "DSTACK_GPUS_PER_NODE": "{FARCAST_GPUS_PER_NODE}",
    "DSTACK_GPUS_NUM": "{FARCAST_TOTAL_GPUS}",
    "DSTACK_MPI_HOSTFILE": "{FARCAST_HOSTFILE}",
    "DSTACK_REPO_DIR": "{FARCAST_WORKSPACE}",
    "DSTACK_WORKING_DIR": "{FARCAST_WORKSPACE}",
}
_WITHOUT_EFFECT = {
    "nvcc": "Farcast has no image of its own. Name an `image` with the CUDA compiler",
    "docker": "Farcast starts no Docker daemon inside a container",
    "dstack": "there is no dstack server to reach",
    "instances": "Farcast picks the machines of a target itself",
    "schedule": "nothing runs between commands to start a job later. Use cron",
    "backend_options": "they are options of dstack's own backends",
}
_CAUSES = {"interruption": ("preemption", "node_failure"), "error": ("failure", "out_of_memory")}
_Event = Literal["no-capacity", "interruption", "error"]
_Events = tuple[_Event, ...]
_Stop = Literal["all-done", "master-done"]
_Spot = Literal["spot", "on-demand", "auto"]

# dstack limits retries by time, and Farcast by number.
_ATTEMPTS = 10


def translate(source: Source) -> list[Draft]:
    source.report.allow_duplicates()
    task = source.section(source.overridden())
    if (kind := _type_of(task)) is None:
        return []
    job: Draft = {"name": task.node("name"), "python": task.node("python"), "inputs": {}, "volumes": {}}
    _add_variables(job, task)
    _add_image(job, task)
    job["dependencies"] = []
    if kind == "task":
        groups = [source.section(group) for group in task.items("groups")] or [task]
    else:
        groups = [kinds.replica_of(task) if kind == kinds.SERVICE else task]
    machines = [machine_of(group.section("resources")) for group in groups]
    if any(tree_of(machine).to_data() != tree_of(machines[0]).to_data() for machine in machines):
        source.error(task.node("groups") or source.root, "differ in `resources`, and a job's nodes are all alike.")
    job["resources"] = machines[0]
    sizes = [group.read("nodes", Count) or 1 for group in groups]
    job["nodes"] = sum(sizes)
    job["ports"] = [_port(item, source) for group in groups for item in group.items("ports")]
    if kind == kinds.SERVICE:
        kinds.add_service(job, task)
    _add_placement(job, task)
    _add_limits(job, task)
    _add_retry(job, task)
    _add_volumes(job, task)
    start = add_code(job, task)
    job["setup"] = _at_line(_join_commands(task.items("setup"), task, job), task.node("setup"))
    if kind == kinds.DEV_ENVIRONMENT:
        stay = kinds.dev_script(task, _join_commands(task.items("init"), task, job))
        command: str | None = source.script or stay
    else:
        command = _command(groups, sizes, task, job)
    if command == _OWN_COMMAND and not any(map(task.node, ("repos", "files", "working_dir"))):
        job["workdir"], start = None, ""  # It then starts in the image's own folder.
    script = command and start + _with_addresses(command, sizes, task)
    if task.read("stop_criteria", _Stop) == "master-done" and script and job["nodes"] > 1:
        script = _end_with_first_node(script)
    job["run"] = _at_line(script, None if source.script else groups[0].node("commands"))
    task.accept("resources", "home_dir", "single_branch")
    task.drop(_WITHOUT_EFFECT)
    return [job]


def _at_line(script: str | None, place: Node | None) -> Node | str | None:
    """Gives a script the line of its first command, so that a failed install can name that line."""
    return place.beside(script) if place and script else script


def _type_of(task: Section) -> str | None:
    source, named = task.source, "`task`, `service` or `dev-environment`"
    kind = (source.text(node := task.node("type")) or "task").strip().lower()
    if node is None or kind in _TYPES:
        return kind
    if kind in _OTHER_TYPES:
        source.report.error(node, "type", f"this is a dstack {kind}, and Farcast runs only a {named}.")
    else:
        source.error(node, f"must be {named} in a dstack file, not `{kind[:60]}`.{suggest(kind, _TYPES)}")
    task.rest()
    return None


def _add_variables(job: Draft, task: Section) -> None:
    """Reads `env`. A name without a value becomes a secret, which is looked up in the user's environment too."""
    source = task.source
    given: dict[str, Node] = {}
    for item in task.items("env"):
        if isinstance(item.value, dict):
            given |= source.entries(item)
            continue
        name, equals, value = (source.text(item) or "").partition("=")
        given[name] = item.beside(value)
        given[name].plain = not equals
    job["env"] = {}
    job["node_env"] = {name: value for name, value in _VARIABLES.items() if name not in given}
    for name, child in given.items():
        text = child.value if isinstance(child.value, str) else ""
        if child.is_null:
            source.secret(name, child)
        elif not _EXPRESSION.search(text):
            job["env"][name] = child
        elif (template := _expand(child, text, task, job, "{%s}")) != f"{{{name}}}":
            job["node_env"][name] = child.beside(template)


def _expand(place: Node, text: str, task: Section, job: Draft, reference: str) -> str:
    """Replaces dstack's `${{ ... }}`. `reference` is the %-format in which the result refers to a variable."""
    source = task.source

    def value(match: re.Match[str]) -> str:
        space, name = match.groups()
        if space == "secrets":
            return reference % source.secret(name, place)
        if space == "env":
            return str(job["env"][name].value) if name in job["env"] else reference % source.secret(name, place)
        if (space, name) == ("run", "args"):
            return task.section("run").text("args") or ""
        if space == "dstack" and name in ("node_rank", "job_num"):
            return reference % "FARCAST_NODE_RANK"
        source.error(place, f"uses `{space}.{name}`, which Farcast cannot fill in. Use a variable instead.")
        return ""

    return _EXPRESSION.sub(value, text).replace("$${{", "${{")


def _add_image(job: Draft, task: Section) -> None:
    source = task.source
    image: Draft = {"name": task.node("image"), "user": task.node("user"), "privileged": task.node("privileged")}
    login = task.section("registry_auth")
    for key in ("username", "password"):
        if (node := login.node(key)) and (text := source.text(node)):
            match = _EXPRESSION.fullmatch(text.strip())
            literal: Node | None = node
            if match:
                literal = job["env"].get(match[2]) if match[1] == "env" else None
            if literal and key == "username":
                image[key] = literal
                continue
            name = match[2] if match else "REGISTRY_PASSWORD"
            image[f"{key}_secret"] = source.secret(name, node, source.text(literal))
            job["env"].pop(name, None)
    if image["name"]:
        job["image"] = image
    else:
        task.drop(dict.fromkeys(("user", "privileged", "registry_auth"), "the task names no `image`"))
    job["shell"] = [task.node("shell") or ("sh" if image["name"] else "bash")]


def _command(groups: list[Section], sizes: list[int], task: Section, job: Draft) -> str | None:
    source = task.source
    entrypoint = task.text("entrypoint")
    for group in groups:
        group.accept("name", "commands")
    if source.script:
        return source.script
    if entrypoint:
        return " ".join([entrypoint, *map(shlex.quote, task.texts("commands"))])
    scripts = [_join_commands(group.items("commands"), task, job) for group in groups]
    if job.get("image"):
        scripts = [script or _OWN_COMMAND for script in scripts]
    if not all(scripts):
        message = "`commands` is missing. Add it, name an `image` that has a command, or give `-- COMMAND`."
        source.report.error(groups[scripts.index(None)].place or source.root, "commands", message)
        return None
    if len(scripts) == 1:
        return scripts[0]
    tests = (f'[ "$FARCAST_NODE_RANK" -lt {sum(sizes[: index + 1])} ]' for index in range(len(sizes)))
    return "if " + "elif ".join(f"{test}; then\n{script}" for test, script in zip(tests, scripts, strict=True)) + "fi\n"


def _with_addresses(script: str, sizes: list[int], task: Section) -> str:
    def address(match: re.Match[str]) -> str:
        group, node = int(match[1]), int(match[2])
        if group >= len(sizes) or node >= sizes[group]:
            place = task.node("groups", "commands") or task.source.root
            task.source.error(place, f"names node {node} of group {group}, which does not exist. Both count from 0.")
        return f'$(echo "$FARCAST_NODE_IPS" | sed -n {sum(sizes[:group]) + node + 1}p)'

    return _ADDRESS.sub(address, script)


def _end_with_first_node(script: str) -> str:
    """Runs the script in the background on all nodes but the first, so that they stop when the first ends."""
    return f'commands() {{\n{script}\n}}\nif [ "$FARCAST_NODE_RANK" = 0 ]; then commands; else commands & fi\n'


def _join_commands(commands: list[Node], task: Section, job: Draft) -> str | None:
    """Joins commands into one script, which stops at the first that fails."""
    lines = []
    for node in commands:
        command = _expand(node, task.source.text(node) or "", task, job, "${%s}").strip()
        if any(line.strip()[:1] not in ("", "#") for line in command.split("\n")):
            # `&&` cannot follow a comment, a `&` or a `;`, and would bind only the last of several lines.
            enclose = "\n" in command or "#" in command or command.endswith(("&", ";"))
            lines.append(f"{{ {command}\n}}" if enclose and len(commands) > 1 else command)
    return " &&\n".join(lines) + "\n" if lines else None


def _port(item: Node, source: Source) -> Node:
    if not isinstance(item.value, dict):
        return item.beside((source.text(item) or "0").removeprefix("*:"))
    port = source.section(item)
    return item.beside(":".join(filter(None, (port.text("local_port"), source.text(port.required("container_port"))))))


def _add_placement(job: Draft, task: Section) -> None:
    source = task.source
    policy = task.read("spot_policy", _Spot)
    job["resources"] |= {
        "clouds": [item.beside("ssh") if item.value == "remote" else item for item in task.items("backends")],
        "regions": task.node("regions"),
        "zones": task.node("availability_zones"),
        "instance_types": task.node("instance_types"),
        "reservation": task.node("reservation"),
        "max_price": task.node("max_price"),
        "spot": policy in ("spot", "auto"),
        "spot_fallback": policy == "auto",
    }
    job["labels"], job["priority"] = task.entries("tags"), task.node("priority")
    fleets = [item.get("name") or item for item in task.items("fleets")]
    job["target"] = fleets[0] if fleets else None
    for fleet in fleets[1:]:
        source.warn(fleet, "has no effect: the first fleet is taken as the name of the target.")
    for key, usual, reason in (
        ("creation_policy", "reuse-or-create", "name a cluster with `-c` to reuse it"),
        ("startup_order", "any", "all nodes start together"),
    ):
        if (task.text(key) or usual) != usual:
            task.drop({key: reason})


def _add_limits(job: Draft, task: Section) -> None:
    for own, key in (("max_duration", "timeout"), ("stop_duration", "grace"), ("idle_duration", "idle_timeout")):
        node = task.node(own)
        if node and str(node.value).lower() in ("off", "false", "-1"):
            if key == "idle_timeout":
                job["on_idle"] = "keep"
        elif node and str(node.value).lower() != "true":
            job[key] = node
    if (policy := task.section("utilization_policy")).place:
        job["stall_timeout"] = policy.required("time_window")
        job["min_gpu_utilization"] = job["stall_timeout"] and policy.required("min_gpu_utilization")


def _add_retry(job: Draft, task: Section) -> None:
    source, node = task.source, task.node("retry")
    if node is None or not (isinstance(node.value, dict) or source.read(node, bool)):
        return
    retry = source.section(node if isinstance(node.value, dict) else None)
    events = retry.read("on_events", _Events) or ("no-capacity", "interruption", "error")
    when = [cause for event, causes in _CAUSES.items() if event in events for cause in causes]
    duration = retry.node("duration")
    job["retry"] = {
        "attempts": _ATTEMPTS if when else 1,
        "when": when or None,
        "wait_for_capacity": (duration or "1h") if "no-capacity" in events else None,
    }


def _add_volumes(job: Draft, task: Section) -> None:
    source = task.source
    for item in task.items("volumes"):
        if not isinstance(item.value, dict):
            origin, _, path = (source.text(item) or "").partition(":")
            key = "instance_path" if origin.startswith("/") else "name"
            item = item.beside({key: item.beside(origin)} | ({"path": item.beside(path)} if path else {}))
        volume = source.section(item)
        names = volume.items("name")
        for other in names[1:]:
            source.warn(other, "has no effect: the first volume is the one that is mounted.")
        if names and _EXPRESSION.search(str(names[0].value)):
            message = f"`{names[0].origin}` differs by node, and a job mounts the same volumes on all. Name one volume."
            source.report.missing_here(names[0], names[0].origin, message)
        parts = {"name": names[0] if names else None, "host_path": volume.node("instance_path")}
        parts["optional"] = volume.node("optional")
        if path_text := source.text(volume.required("path")):
            job["volumes"][path_text] = item.beside({key: node for key, node in parts.items() if node})
