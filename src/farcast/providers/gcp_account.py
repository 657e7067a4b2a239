"""What a Google Cloud project can launch: its GPU quotas, its reservations, and whether a machine may end itself."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from farcast.model.clouds import Offer
from farcast.model.errors import FarcastError
from farcast.model.resources import Machine
from farcast.model.status import Finding
from farcast.providers import quotas
from farcast.providers.base import CloudError, ask_each, required
from farcast.providers.gcp_api import QUOTAS_PAGE, GcpApi

_EVERYWHERE = "GPUS_ALL_REGIONS"
_GPU_METRIC = re.compile(r"(PREEMPTIBLE_)?NVIDIA_(?!K80|P100)\w+(?<!VWS)_GPUS")
_ENDS_BOTH = ("roles/owner", "roles/editor")
_ENDS_A_VM = ("roles/compute.instanceAdmin.v1", "roles/compute.instanceAdmin", "roles/compute.admin", *_ENDS_BOTH)
_ENDS_A_TPU = ("roles/tpu.admin", *_ENDS_BOTH)
_OWN_ROLE = "farcastTimer"
"""The manual's role for the default service account."""
_NOT_ENABLED = "the Compute Engine API is not enabled, so its quotas are unknown. The first launch enables it"


class GcpAccount:
    def __init__(self, api: GcpApi) -> None:
        self._api = api

    def screen(self, offers: Sequence[Offer], machines: Sequence[Machine]) -> list[Offer]:
        questions: dict[str, Callable[[], Any]] = {"project": self._project, "policy": self.policy}
        if any(offer.gpu for offer in offers):
            questions["regions"] = self._regions
        if any(machine.reservation for machine in machines):
            questions["reservations"] = self._reservations
        answers = ask_each(lambda topic: questions[topic](), questions)
        if (project := required(answers["project"])) is None:
            return [replace(offer, note=f"at gcp {_NOT_ENABLED}") for offer in offers]
        known = {(one.name, one.region): one for one in self._quotas(project, required(answers.get("regions", [])))}
        reserved = required(answers.get("reservations", {}))
        rights = functools.cache(lambda tpu: self.timer_problem(project, answers["policy"], tpu=tpu))

        def screened(offer: Offer) -> Offer:
            if problem := rights(offer.is_tpu):
                if offer.is_tpu and not isinstance(answers["policy"], FarcastError):
                    return quotas.blocked(offer, "not allowed", problem)
                offer = replace(offer, note=problem)
            name = machines[offer.choice].reservation
            if name and "/" not in name and not offer.is_tpu:  # With a path, it is another project's.
                if (offer.instance_type, offer.zone) in reserved.get(name, ()):
                    return offer
                where = ", ".join(f"{kind} in {zone}" for kind, zone in reserved.get(name, ()))
                why = f"the reservation is for {where}" if where else f"the project has no reservation `{name}`"
                return quotas.blocked(offer, "not allowed", why)
            if name or offer.is_tpu or not offer.gpu:
                return offer
            metric = f"NVIDIA_{offer.gpu.upper().replace('-', '_')}_GPUS"
            as_spot = known.get((f"PREEMPTIBLE_{metric}", offer.region)) if offer.spot else None
            # A spot machine counts against the usual quota until the project has been granted one for spot.
            regional = as_spot if as_spot and as_spot.limit else known.get((metric, offer.region))
            return quotas.checked(offer, offer.gpus_per_node * offer.nodes, known.get((_EVERYWHERE, None)), regional)

        return list(map(screened, offers))

    def diagnose(self) -> list[Finding]:
        questions: dict[str, Callable[[], Any]] = {"project": self._project, "policy": self.policy}
        questions["regions"] = self._regions
        answers = ask_each(lambda topic: questions[topic](), questions)
        if (project := required(answers["project"])) is None:
            return [Finding("gcp", "warning", _NOT_ENABLED)]
        found = quotas.findings("gcp", self._quotas(project, required(answers["regions"])))
        if problem := self.timer_problem(project, answers["policy"], tpu=False):
            found.append(Finding("gcp", "warning", problem))
        return found

    def policy(self) -> Any:
        options = {"options": {"requestedPolicyVersion": 3}}
        return self._api("POST", f"{self._api.url('cloudresourcemanager')}:getIamPolicy", options)

    def timer_problem(self, project: Any, policy: Any, *, tpu: bool) -> str | None:
        """Says why a machine may be unable to delete itself, what that would cost, and the remedy."""
        member, roles = f"serviceAccount:{project.get('defaultServiceAccount')}", _ENDS_A_TPU if tpu else _ENDS_A_VM
        if isinstance(policy, FarcastError):
            problem = "Farcast cannot tell whether gcp's default service account may delete its own machine. If not"
        else:
            held = {one["role"] for one in policy.get("bindings", ()) if member in one["members"]}
            if held & {*roles, f"projects/{self._api.project}/roles/{_OWN_ROLE}"}:
                return None
            problem = "gcp's default service account may not delete its own machine. So"
        cost = "an idle TPU bills on" if tpu else "an idle machine only switches off, and its disk bills on"
        grant = f"gcloud projects add-iam-policy-binding {self._api.project} --member {member} --role {roles[0]}"
        return f"{problem} {cost} when no command runs. `{grant}` allows it"

    def check_timer(self, project: Any, *, tpu: bool) -> None:
        """Refuses a TPU that could not delete itself. Also enables the API by which later plans read the policy."""
        try:
            policy = self._api.enabling("cloudresourcemanager", self.policy)
        except CloudError:  # The plan has warned that the policy cannot be read.
            return
        if tpu and (problem := self.timer_problem(project, policy, tpu=True)):
            raise CloudError(problem, "cloud", obstacle="not allowed")

    def _project(self) -> Any:
        return self._api("GET", self._api.url("compute"), absent=True)

    def _regions(self) -> list[Any]:
        pages = self._api.pages(f"{self._api.url('compute')}/regions?maxResults=500")
        return [region for page in pages for region in page.get("items", ())]

    def _reservations(self) -> dict[str, list[tuple[str | None, str]]]:
        """Returns the machine type and zone of each reservation, by name."""
        found: dict[str, list[tuple[str | None, str]]] = {}
        for page in self._api.pages(f"{self._api.url('compute')}/aggregated/reservations?maxResults=500"):
            for scope, listed in page.get("items", {}).items():
                for one in listed.get("reservations", ()):
                    kind = one.get("specificReservation", {}).get("instanceProperties", {}).get("machineType")
                    found.setdefault(one["name"], []).append((kind, scope.rpartition("/")[2]))
        return found

    def _quotas(self, project: Any, regions: list[Any]) -> list[quotas.Quota]:
        """Returns the GPU quotas. Compute's API does not give the on-demand quota of the H100 and newer GPUs."""
        page = f"{QUOTAS_PAGE}?project={self._api.project}"
        return [
            quotas.Quota(
                name=one["metric"], region=region, limit=one["limit"], used=one["usage"], unit="GPUs", request=page
            )
            for region, holder in [(None, project), *((region["name"], region) for region in regions)]
            for one in holder.get("quotas", ())
            if one["limit"] >= 0 and (_GPU_METRIC.fullmatch(one["metric"]) or one["metric"] == _EVERYWHERE)
        ]
