"""The launcher's messages and questions, and the output of its jobs."""

import codecs
import logging
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

import click

from farcast.model.clouds import Plan
from farcast.model.errors import InputError
from farcast.model.events import Event, LogChunk, Notice, Step
from farcast.model.units import format_dollars

_CHOICES = {
    "log_style": ("auto", "pretty", "record"),
    "color_mode": ("auto", "true", "false"),
    "verbosity": tuple("0123"),
}


class Terminal:
    def __init__(self, settings: Mapping[str, Any] | None, *, confirm: bool) -> None:
        """`settings` are those of `logging`. Without them, messages go to Hydra's log."""
        self._settings = settings and {key: str(value).lower() for key, value in settings.items()}
        for key, value in (self._settings or {}).items():
            if value not in _CHOICES.get(key, ()):
                known = ", ".join(_CHOICES.get(key, _CHOICES))
                raise InputError(f"`hydra.launcher.logging.{key}` cannot be `{value}`. Use one of {known}.")
        self._agreed = float("-inf") if confirm else float("inf")
        self._lock = threading.Lock()
        self._lines: dict[tuple[int, str], tuple[codecs.IncrementalDecoder, list[str]]] = {}

    def say(self, message: str, level: int = logging.INFO) -> None:
        settings = self._settings
        if not settings:
            logging.getLogger("farcast").log(level, "%s", message)
        elif level >= logging.INFO or settings["verbosity"] != "0":
            if settings["log_style"] == "record" or (settings["log_style"] == "auto" and not sys.stdin.isatty()):
                message = f"{time.strftime('%Y-%m-%d %H:%M:%S')}\t{logging.getLevelName(level)} -- {message}"
            colour = {"true": True, "false": False}.get(settings["color_mode"])
            click.secho(message, fg="yellow" if level > logging.INFO else "cyan", err=True, color=colour)

    def warn(self, message: str) -> None:
        self.say(message, logging.WARNING)

    def show(self, event: Event) -> None:
        if isinstance(event, Notice):
            self.say(event.message, logging.WARNING if event.warning else logging.INFO)
        elif isinstance(event, Step):
            self.say(f"Node {event.node}: {event.step} {event.detail}".rstrip(), logging.DEBUG)
        elif isinstance(event, LogChunk):
            self._output(event)

    def flush(self) -> None:
        for (_, stream), (_, held) in self._lines.items():
            getattr(sys, stream).write("".join(held))
        self._lines.clear()

    def consent(self, plan: Plan) -> bool:
        """Asks again only for a price above one that was agreed to, as a sweeper may launch many batches."""
        offer, most = plan.offers[0], plan.most_hourly
        what = (f"{plan.times} times " if plan.times > 1 else "") + f"{offer.instance_type} at {offer.place}"
        question = f"Rent {what} for {format_dollars(offer.hourly * plan.times)} an hour"
        question += f", or failing that others for up to {format_dollars(most)}?" if plan.offers[1:] else "?"
        if most > self._agreed:
            if not sys.stdin.isatty():
                raise InputError(f"{question} There is no terminal to ask on: add `hydra.launcher.confirm=false`.")
            if not click.confirm(question, err=True):
                raise InputError("nothing was rented.")
            self._agreed = most
        return True

    def _output(self, chunk: LogChunk) -> None:
        """Prints only whole lines, so that the output of two jobs is not mixed within a line."""
        with self._lock:
            fresh = (codecs.getincrementaldecoder("utf-8")("replace"), list[str]())
            decoder, held = self._lines.setdefault((chunk.node, chunk.stream), fresh)
            text = decoder.decode(chunk.data)
            if cut := max(text.rfind("\n"), text.rfind("\r")) + 1:
                print("".join(held), text[:cut], sep="", end="", file=getattr(sys, chunk.stream), flush=True)
                held.clear()
            held.append(text[cut:])
