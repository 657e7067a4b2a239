"""Fetches a job's image and bucket inputs on a login node, for compute nodes that have no internet."""

from __future__ import annotations

import json

from farcast.runner.buckets import transfers
from farcast.runner.containers import apptainer, engines, pyxis
from farcast.runner.protocol import PRIVATE
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import JobFolder


def prefetch(folder: JobFolder, spec: Spec, secrets: dict[str, str]) -> bool:
    """Returns True if the image is now a file in Farcast's folder. Docker and Podman keep theirs on each node."""
    root, private = folder.root, json.loads(secrets.get(PRIVATE, '{"registry": null}'))
    transfers.prefetch(root, spec, private, lambda: None)
    image = spec["image"]
    if image is None or apptainer.is_file_image(image["name"]) or pyxis.is_file_image(image["name"]):
        return False
    try:
        engine, program = engines.choose(image)
    except NodeError:
        return False  # The nodes that run it may have one that this one lacks.
    if engine is pyxis.Pyxis:
        pyxis.stored_image(folder, image, private["registry"], lambda: None)
    elif engine is apptainer.Apptainer:
        apptainer.stored_image(program, root, image, private["registry"], lambda: None)
    return engine.shares_setup
