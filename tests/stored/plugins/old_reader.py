"""A reader written for release 0.1.0. Never update it: it stands for the plugins that users have."""

from farcast.formats.source import Draft, Source
from farcast.formats.tree import Node


def recognises(root: Node) -> bool:
    return root.get("recipe") is not None


def translate(source: Source) -> list[Draft]:
    recipe = source.section(source.overridden()).section("recipe")
    if oven := recipe.node("oven"):
        source.warn(oven, "has no effect: every node is warm.")
    return [{"name": recipe.node("title"), "run": recipe.node("cook"), "env": recipe.entries("ingredients")}]
