"""Turns a suite's entries into its tests: `DEFAULTS`, `variations`, `matrix` and overrides."""

import itertools
import math
import re
from collections.abc import Iterator

from farcast.formats.overrides import apply_overrides
from farcast.formats.source import Source
from farcast.formats.tree import Node

_MAX_TESTS = 2000
_MAX_VALUES = 200_000


def tests_of(source: Source) -> list[Node]:
    """Returns each test with its overrides.

    An override is for every test, unless it starts with a test's name or position, as `train.run.timeout=60` does.
    """
    tests: list[Node] = []
    defaults = Node({})
    values = 0
    for item in source.items(source.root):
        if not source.is_mapping(item):
            continue
        entry = item.named("")
        if _name(entry) == "DEFAULTS":
            defaults = entry.without("name")
            continue
        for test in _variants(entry.beside({}).merged(defaults).merged(entry), source):
            tests.append(test)
            if len(tests) > _MAX_TESTS or (values := values + test.size()) > _MAX_VALUES:
                source.error(source.root, f"has more than {_MAX_TESTS:,} tests or {_MAX_VALUES:,} values. Split it.")
                return []
    names = [_name(test) for test in tests]
    for override in source.overrides:
        key = override.partition("=")[0]
        prefixes = [
            next((f"{start}." for start in (name, index) if key.startswith(f"{start}.")), None)
            for index, name in enumerate(names)
        ]
        for index, prefix in enumerate(prefixes):
            if prefix or not any(prefixes):
                tests[index] = apply_overrides(tests[index], [override.removeprefix(prefix or "")], source.report)
    return tests


def _name(test: Node) -> str:
    return str((test.get("name") or Node("")).value)


def _variants(entry: Node, source: Source) -> Iterator[Node]:
    variations, matrix = entry.get("variations"), entry.get("matrix")
    test = entry.without("variations", "matrix")
    if matrix:
        if variations:
            source.error(variations.named("variations"), "cannot be used with `matrix`. Keep one of them.")
        yield from (_fill_matrix(test, values) for values in _combinations(matrix.named("matrix"), source))
        return
    if not (listed := source.items(variations and variations.named("variations"))):
        yield test
    for variation in listed:
        section = source.section(variation)
        if section.place and (suffix := source.text(section.required("__suffix__"))):
            name = Node({"name": variation.beside(f"{_name(test)}.{suffix}")})
            yield test.merged(variation.without("__suffix__")).merged(name)
        section.rest()


def _combinations(node: Node, source: Source) -> list[dict[str, str]]:
    matrix = source.section(node)
    axes = {
        name: [source.text(item) or "" for item in source.items(values)]
        for name, values in matrix.entries("setup").items()
    }
    adjustments = [source.section(item).entries("with") for item in matrix.items("adjustments")]
    if math.prod(map(len, axes.values())) > _MAX_TESTS:
        source.error(node, f"makes more than {_MAX_TESTS:,} tests. Split it.")
        return []
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())] + [
        {name: source.text(value) or "" for name, value in adjustment.items()} for adjustment in adjustments
    ]


def _fill_matrix(test: Node, values: dict[str, str]) -> Node:
    def fill(node: Node, text: str) -> Node:
        return node.holding(re.sub(r"\{\{\s*(\w+)\s*\}\}", lambda match: values.get(match[1], match[0]), text))

    return test.with_scalars(fill)
