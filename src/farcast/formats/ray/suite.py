"""Reads a Ray release suite, in its first spelling or its later one. Each test is one job."""

import os
import shlex
from collections.abc import Callable

from farcast.formats import native
from farcast.formats.paths import client_path
from farcast.formats.ray.companions import ANYSCALE_ONLY, environment_of, machines_of, pip_install, rendered
from farcast.formats.ray.variants import tests_of
from farcast.formats.source import Draft, Section, Source
from farcast.formats.tree import Node, tree_of
from farcast.formats.writer import tidy_job
from farcast.model.fields import Amount

_RESULTS = "{FARCAST_OUTPUT_DIR}/results.json"
_DEFAULT_TIMEOUT = 1800
_ABOUT = ("team", "frequency", "alert", "env")
_FOR_ANYSCALE = (
    *("cloud_id", "cloud_name", "cloud", "project_id"),
    *("app_config_id", "compute_template_id", "compute_on_k8s"),
)


def translate(source: Source) -> list[Draft]:
    source.report.allow_duplicates()
    if not isinstance(source.root.value, list):
        part = any(source.root.get(key) for key in ("base_image", "post_build_cmds", "head_node_type"))
        kind = "one of the files that a Ray suite names" if part else "no Ray suite"
        source.error(source.root, f"is {kind}. Give the suite itself, which is a list of tests.")
        return []
    suite = _Suite(source)
    jobs = [suite.job(test) for test in tests_of(source)]
    if not jobs and not source.report.errors:
        source.error(source.root, "has no tests. Add one.")
    return jobs


class _Suite:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._companions: dict[tuple[str, object], Draft] = {}

    def job(self, test: Node) -> Draft:
        changes = test.get("smoke_test")
        test = test.without("smoke_test")
        job = self._draft(test)
        if job["run"] is None:
            return job
        if changes is None or not self._source.is_mapping(changes.named("smoke_test")):
            job["test"]["smoke"] = _as_smoke_test(job)
            return job
        smoke = self._draft(test.merged(changes))
        smoke |= _as_smoke_test(smoke) if smoke["run"] else {"run": job["run"]}
        read = [native.read(tree_of(draft), self._source.folder, self._source.report) for draft in (job, smoke)]
        if all(read):
            full, small = (tidy_job(jobs[0]) for jobs in read)
            job["test"]["smoke"] = {key: small.get(key) for key in full | small if small.get(key) != full.get(key)}
        return job

    def _draft(self, node: Node) -> Draft:
        source = self._source
        test = source.section(node)
        cluster, run = test.section("cluster"), test.section("run")
        working_dir = test.node("working_dir")
        folder = client_path((source.text(working_dir) or ".").removeprefix("//"), source.folder)
        environment = self._companion(cluster.node("app_config", "cluster_env"), folder, environment_of)
        machines = self._companion(cluster.node("compute_template", "cluster_compute"), folder, machines_of)
        env, setup = _read_byod(cluster.section("byod"), folder)
        setup = environment.get("setup", []) + setup
        results = next(filter(None, (section.text("results") for section in (run, cluster, test))), None)
        cluster.accept("results")
        test.accept("results")
        waiting = run.section("wait_for_nodes")
        job: Draft = machines | {
            "name": test.required("name"),
            "workdir": working_dir.beside(folder) if working_dir else folder,
            "python": test.node("python"),
            "dependencies": [],
            "image": environment.get("image"),
            "env": environment.get("env", {}) | env,
            "node_env": {"TEST_OUTPUT_JSON": results or _RESULTS, "IS_SMOKE_TEST": "0"},
            "setup": "\n".join(setup) + "\n" if setup else None,
            "prepare": run.node("prepare"),
            "prepare_timeout": run.node("prepare_timeout"),
            "run": _command(run, test),
            "run_on": "first",
            "shell": ["bash", "-e"],
            "timeout": run.node("timeout") or _DEFAULT_TIMEOUT,
            "retry": (run.read("num_retries", Amount) or 0) + 1,
            "test": _test_section(test, run) | {"results": results},
        }
        job.setdefault("nodes", waiting.read("num_nodes", Amount) or 1)
        if job["prepare"] and not job["prepare_timeout"]:
            job["prepare_timeout"] = job["timeout"]
        on_client = run.read("use_connect", bool) or run.text("type") == "client"
        job["ray"] = job.get("ray", {}) | {
            "driver": "client" if on_client else "head",
            "wait_for_nodes": waiting.node("num_nodes"),
            "wait_timeout": waiting.node("timeout"),
        }
        idle = [section.node("autosuspend_mins") for section in (run, cluster)]
        if minutes := idle[0] or idle[1]:
            job |= {"on_idle": "keep"} if minutes.value == "-1" else {"idle_timeout": source.minutes(minutes)}
        run.accept("type", "file_manager")
        cluster.accept("anyscale_sdk_2026")
        cluster.drop(dict.fromkeys(_FOR_ANYSCALE, ANYSCALE_ONLY))
        cluster.drop({"ray_version": "it picks one of Anyscale's images. Install that version in the environment"})
        test.drop({"driver_setup": "it prepares the machine of Ray's own CI"})
        return job

    def _companion(self, referrer: Node | None, folder: str, read: Callable[[Section], Draft]) -> Draft:
        """Reads a file that a test names. Many tests name the same one, so the result is cached."""
        source = self._source
        if referrer is None or not (name := source.text(referrer)):
            return {}
        path = os.path.normpath(os.path.join(folder, name))
        if (path, read) not in self._companions:
            root = rendered(path, referrer, source)
            self._companions[path, read] = read(source.section(root)) if root else {}
        return self._companions[path, read]


def _command(run: Section, test: Section) -> str | None:
    source = run.source
    arguments = run.texts("args")
    run.accept("script")
    if source.script:
        return source.script
    if (script := source.text(run.node("script"))) is None:
        source.report.error(run.place or test.place, "run.script", "`run.script` is missing. Add it.")
        return None
    return " ".join([script.strip(), *arguments])


def _as_smoke_test(job: Draft) -> Draft:
    return {"run": f"{job['run']} --smoke-test", "node_env": job["node_env"] | {"IS_SMOKE_TEST": "1"}}


def _read_byod(byod: Section, folder: str) -> tuple[dict[str, Node], list[str]]:
    """Returns the variables and setup lines of `byod`, which later suites have in place of the environment file."""
    source = byod.source
    node = byod.node("runtime_env")
    env = {}
    if node and isinstance(node.value, dict):
        env = source.entries(node)
    else:
        for item in source.items(node):
            name, _, value = (source.text(item) or "").partition("=")
            env[name] = item.beside(value)
    setup = pip_install(byod.texts("pip"))
    if (script := byod.text("post_build_script")) and os.path.isfile(os.path.join(folder, script)):
        setup.append(f"bash {shlex.quote(script)}")
    else:
        byod.drop({"post_build_script": "that script is not in `working_dir`. Copy it there"})
    byod.drop(dict.fromkeys(("type", "python_depset"), "it picks one of the images that Ray's own CI builds"))
    return env, setup


def _test_section(test: Section, run: Section) -> Draft:
    source = test.source
    about = {key: node for key in _ABOUT if (node := test.node(key))}
    for key in ("owner", "legacy"):
        parts = source.entries_or_value(test.node(key))
        about |= {f"{key} {name}".strip(): part for name, part in parts.items()}
    artifacts = {"artifact": node} if (node := run.node("artifact_path")) else {}
    for item in (*test.items("artifacts"), *run.items("artifacts")):
        artifacts |= source.entries(item)
    return {
        "group": test.node("group"),
        "about": about,
        "artifacts": artifacts,
        "repeat": test.node("repeated_run"),
        "stable": test.node("stable"),
        "long_running": run.node("long_running"),
        "heartbeat_key": run.node("time_key"),
        "heartbeat_timeout": run.node("max_update_delay"),
    }
