"""The README and the pages of the manual, taken apart."""

import re

from lab import CHECKOUT

PAGES = [
    "README.md",
    "benchmarks/README.md",
    *sorted(str(path.relative_to(CHECKOUT)) for path in (CHECKOUT / "docs").rglob("*.md")),
]
_UPKEEP = re.compile(
    r"(\w+=\S+ )*((pip|pipx|uv tool) install |scripts/|python benchmarks/|\.venv/bin/python -m pytest )"
)
_FENCED = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


def text_of(page):
    return (CHECKOUT / page).read_text()


def languages(page):
    return {language for language, _ in _FENCED.findall(text_of(page))}


def blocks(page, language):
    return [text for found, text in _FENCED.findall(text_of(page)) if found == language]


def typed(block):
    """The commands of a `console` block."""
    return re.findall(r"(?m)^\$ (.*)", _joined(block))


def indented(page):
    """The lines of the blocks that have no fence."""
    return re.findall(r"(?m)^    (\S.*)", _joined(_prose(page)))


def spans(page):
    """What stands between backticks."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", _prose(page))]


def is_upkeep(command):
    """Whether it installs something, or is a script of the project's own. No test runs those."""
    return bool(_UPKEEP.match(command))


def _prose(page):
    return _FENCED.sub("", text_of(page))


def _joined(text):
    return re.sub(r"\\\n *", "", text)
