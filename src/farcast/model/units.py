"""Sizes and durations, as people type and read them."""

import re
from collections.abc import Sequence

_IN_GB = {"k": 2.0**-20, "m": 2.0**-10, "g": 1.0, "t": 2.0**10, "p": 2.0**20}
"""Every size is binary: a machine sold with 64 GB has 64 GiB, and `16GB` and `16 GiB` mean the same."""
_IN_SECONDS = {
    unit: seconds
    for seconds, units in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for unit in units.split()
}
_NUMBER = r"(\d{1,15}(?:\.\d*)?(?:e-\d\d?)?|\.\d+)"


def parse_size(text: str) -> float:
    """Gigabytes. A bare number is gigabytes, and a trailing `+` is allowed since every size is a minimum."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgtp])i?b?)?\s*\+?", text.strip().lower())
    if not match:
        raise ValueError("a size such as `16GB` or `512MB`")
    return _tidy(float(match[1]) * _IN_GB[match[2] or "g"])


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `1h30m`, `2 hours`, `12:00:00` or `1-12:00:00`."""
    text = text.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return _tidy(float(text))
    if clock := re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,6}):([0-5]?\d):([0-5]?\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if re.fullmatch(r"\d+:\d+", text):
        raise ValueError(
            "a duration with its units, such as `1h30m` or `1:30:00` (two numbers could be hours or minutes)"
        )
    part = _NUMBER + r"\s*([a-z]+)\s*"
    parts = re.findall(part, text[:100])
    if not parts or len(text) > 100 or re.sub(part, "", text) or any(unit not in _IN_SECONDS for _, unit in parts):
        raise ValueError("a duration such as `90s`, `30m` or `1h30m`")
    return _tidy(sum(float(number) * _IN_SECONDS[unit] for number, unit in parts))


def format_bytes(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.1f} TB"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{max(seconds, 0):.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def format_dollars(amount: float | None) -> str:
    return "" if amount is None else f"${amount:,.3f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def abridged(names: Sequence[str], most: int) -> str:
    """Lists the first names, and counts the rest."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def _tidy(number: float) -> float:
    return int(number) if number.is_integer() else number
