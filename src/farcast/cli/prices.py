"""The table of offers, and the question before anything is rented."""

from collections.abc import Mapping

import click

from farcast.cli.tables import ago, format_table
from farcast.model.clouds import Offer, Plan
from farcast.model.units import format_dollars

NOT_SET_UP = "not set up"


def offer_table(plan: Plan) -> str:
    header = ("TARGET", "REGION", "INSTANCE", "NODES", "GPUS", "CPUS", "MEMORY", "PER HOUR", "STOPPED", "")
    return format_table(header, [_row(offer) for offer in plan.offers])


def remark(warnings: tuple[str, ...], prices_from: Mapping[str, float]) -> None:
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)
    ages: dict[str, list[str]] = {}
    for cloud in sorted(prices_from, key=lambda cloud: prices_from[cloud]):
        ages.setdefault(ago(prices_from[cloud]), []).append(cloud)
    if listed := "; ".join(f"{age} ({', '.join(clouds)})" for age, clouds in ages.items()):
        click.echo(f"Prices from {listed}.", err=True)


def show(plan: Plan) -> None:
    click.echo(offer_table(plan), err=True)
    remark(plan.warnings, plan.prices_from)


def question(plan: Plan) -> str:
    first, most = plan.offers[0], plan.most_hourly
    times = f"{plan.times} times " if plan.times > 1 else ""
    what = f"Start {plan.restarts}" if plan.restarts else f"Rent {times}{first.instance_type} at {first.place}"
    others = f", or failing that another of these for up to {format_dollars(most)}" if len(plan.offers) > 1 else ""
    return f"{what} for {format_dollars(first.hourly * plan.times)} an hour{others}?"


def _row(offer: Offer) -> tuple[object, ...]:
    return (
        offer.target,
        offer.zone or offer.region,
        offer.instance_type,
        offer.nodes,
        f"{offer.gpu or 'any'}:{offer.gpus_per_node}" if offer.gpus_per_node else "",
        offer.cpus and f"{offer.cpus:g}",
        offer.memory and f"{offer.memory:.0f} GB",
        format_dollars(offer.hourly) if offer.instance_type else "free",
        format_dollars(offer.hourly_stopped or None),
        ", ".join(filter(None, ["spot" if offer.spot else None, None if offer.set_up else NOT_SET_UP, offer.obstacle])),
    )
