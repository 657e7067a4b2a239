"""Runs rounds on several targets at once until enough faults are in, and prints them by kind and target."""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path

from faults import grounds, plans, promises
from faults.rounds import Round
from lab import CHECKOUT

_EVERYWHERE = "ssh,ssh,ssh,ssh,slurm,slurm,pbs,kubernetes,ray," + ",".join(plans.CLOUDS)


def main():
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=1000, help="begin no round once this many faults are in")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="nor after this long")
    parser.add_argument("--on", default=_EVERYWHERE, help="targets; name one twice for two at once")
    parser.add_argument("--round", type=int, help="play only the round of this number, again and again")
    parser.add_argument("--plain", action="store_true", help="leave containers and buckets out")
    parser.add_argument("--controllers", action="store_true", help="play only the rounds that have a controller")
    parser.add_argument("--keep", type=Path, default=CHECKOUT / ".lab/faults", help="where violations are saved")
    options = parser.parse_args()
    targets = options.on.split(",")
    if unknown := set(targets) - set(plans.TARGETS):
        parser.error(f"unknown target {unknown.pop()!r}. Choose from {', '.join(plans.TARGETS)}.")
    if targets.count("kubernetes") > 1:
        parser.error("a lab has one Kubernetes. Name it once.")
    began, forks = time.monotonic(), multiprocessing.get_context("fork")
    reports, enough = forks.Queue(), forks.Event()
    numbers = {target: forks.Value("i", 0) for target in targets}
    ready = forks.Barrier(len(targets))  # Or Kubernetes would still be booting when the others have done.
    for target in targets:
        arguments = (options, target, numbers[target], reports, ready, enough)
        forks.Process(target=_work, args=arguments, daemon=True).start()
    faults, played, failed, working = Counter(), [], 0, len(targets)
    while working:
        if (report := reports.get()) is None:
            working -= 1
            continue
        plan, injected, violations, seconds = report
        faults.update((kind, plan.target) for kind in injected)
        played.append(plan)
        failed += bool(violations)
        print(f"{faults.total():5} {plan.name} in {seconds:.0f}s: {', '.join(injected)}", file=sys.stderr)
        for promise, seen in violations:
            print(f"VIOLATION in {plan.name}, {promise}: {seen}", flush=True)
        if faults.total() >= options.count or time.monotonic() - began > 60 * options.minutes:
            enough.set()
    _summarise(faults, played, list(numbers))
    took = f"{(time.monotonic() - began) / 60:.1f} minutes"
    print(f"Seed {options.seed}: {faults.total()} faults in {len(played)} rounds and {took}; {failed} rounds failed.")
    return bool(failed)


def _work(options, target, counter, reports, ready, enough):
    os.setsid()  # As on a machine of its own: Linux shares the CPU out by session.
    plan = plans.Plan(target, 0)
    try:
        with contextlib.closing(grounds.prepare(target, extras=not options.plain)) as ground:
            ready.wait()
            while not enough.is_set():
                with counter.get_lock():
                    counter.value += 1
                    plan = plans.draw(options.seed, target, options.round or counter.value)
                if options.controllers and not plan.controller:
                    continue
                plan = replace(plan, container=False, mount=False) if options.plain else plan
                began, one = time.monotonic(), Round(ground, plan)
                if violations := promises.broken(one.play()):
                    one.keep(options.keep / f"{options.seed}-{plan.name}-{time.time():.0f}")
                one.clear()
                reports.put((plan, one.injected, violations, time.monotonic() - began))
    except Exception:
        ready.abort()
        reports.put((plan, [], [("the lab itself", traceback.format_exc())], 0))
    reports.put(None)


def _summarise(faults, played, targets):
    rows = [["Fault", *targets, "All"], ["---"] * (len(targets) + 2)]
    for kinds, title in [*(([kind], kind) for kind in plans.FAULTS), (plans.FAULTS, "All")]:
        counts = [sum(faults[kind, target] for kind in kinds) for target in targets]
        rows.append([title, *counts, sum(counts)])
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")
    traits = Counter(
        name
        for plan in played
        for name, has in {
            "two nodes": plan.nodes > 1,
            "retry": plan.attempts > 1,
            "a controller": plan.controller,
            "a sweep": plan.trials,
            "a container": plan.container,
            "a bucket mount": plan.mount,
        }.items()
        if has
    )
    print("Rounds with " + ", ".join(f"{name}: {count}" for name, count in traits.most_common()))


if __name__ == "__main__":
    sys.exit(main())
