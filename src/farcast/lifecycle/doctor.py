"""Checks this machine and the targets, and says what to do about each problem."""

import os
import shutil
from collections.abc import Sequence

from farcast.fleet import accounts, is_for_rent
from farcast.fleet.context import Fleet
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.targets import Targets
from farcast.model.errors import FarcastError
from farcast.model.status import Finding
from farcast.transport.parallel import try_each


def examine(context: NodeContext, fleet: Fleet, names: Sequence[str]) -> list[Finding]:
    """Examines these targets. Without `names`, it examines the client and every target."""
    findings = [] if names else _client(context)
    try:
        targets = Targets(context)
    except FarcastError as error:
        return [*findings, Finding("configuration", "error", str(error))]
    for name in names:
        if name not in targets.names:
            targets.get(name)  # A name that means nothing is bad input, not a finding.

    def diagnose(name: str) -> list[Finding]:
        if not is_for_rent(target := targets.get(name)):
            return context.scheduler(target).diagnose()
        clouds = accounts.meant_by(name)
        return [one for cloud in clouds for one in accounts.diagnose(fleet, cloud, asked_for=cloud in names)]

    answers = try_each(diagnose, names or dict.fromkeys([*targets.names, *accounts.names()]))
    for name, answer in answers.items():
        findings += [Finding(name, "error", str(answer))] if isinstance(answer, FarcastError) else answer
    return findings


def _client(context: NodeContext) -> list[Finding]:
    try:
        findings = [Finding("client", "ok", f"{context.jobs.count():,} jobs recorded in {context.home.path}")]
    except FarcastError as error:
        return [Finding("client", "error", str(error))]
    if os.stat(context.home.path).st_mode & 0o022:
        advice = f"other users can write to {context.home.path}. Run `chmod 700` on it."
        findings.append(Finding("client", "warning", advice))
    if not shutil.which("ssh"):
        findings.append(Finding("client", "warning", "`ssh` is not installed, so only `local` can be used."))
    if not shutil.which("git"):
        advice = "`git` is not installed, so only .gitignore files decide what is uploaded."
        findings.append(Finding("client", "warning", advice))
    return findings
