"""What a pod needs to start with no client: the runner, and the job with its files, cut to fit into Secrets."""

import json
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from farcast.data.snapshots import Snapshots
from farcast.data.upload import contents_of
from farcast.model.launch import Snapshot
from farcast.runner.protocol import manifest as manifests
from farcast.transport import bootstrap

if TYPE_CHECKING:
    from farcast.runner.protocol.pods import PodRequest
    from farcast.runner.protocol.spec import Spec

MOST = 3 * 2**20
"""The largest bundle, in compressed bytes. The API server keeps every Secret in etcd and in memory."""
_SECRET = 2**20
"""The most bytes that a Secret holds. The first Secret holds the runner too."""
_BESIDE_RUNNER = 2**17
"""Room for the loader and for the pod's request, which names a folder for each node."""
_WORTH_COMPRESSING = 20 * MOST


def pack(store: Snapshots, snapshots: Sequence[Snapshot], specs: "list[Spec]") -> list[bytes] | None:
    """Packs the bundle into parts. Returns None if it is too large."""
    if sum(snapshot.bytes for snapshot in snapshots) > _WORTH_COMPRESSING:
        return None
    sources = [(snapshot, *contents_of(store, snapshot)) for snapshot in snapshots]
    encoded = {snapshot.id: manifests.encode(manifest) for snapshot, manifest, _, _ in sources}
    listing = {
        "specs": specs,
        "contents": [content for _, _, contents, _ in sources for content in contents],
        "manifests": [(snapshot, len(data)) for snapshot, data in encoded.items()],
    }
    compressor = zlib.compressobj(3)
    packed = bytearray(compressor.compress(json.dumps(listing).encode() + b"\n"))
    for chunks in [*(chunks for _, _, _, chunks in sources), encoded.values()]:
        for chunk in chunks:
            packed += compressor.compress(chunk)
            if len(packed) > MOST:
                return None
    packed += compressor.flush()
    size = _SECRET - len(bootstrap.bundle()) - _BESIDE_RUNNER
    return [bytes(packed[start : start + size]) for start in range(0, len(packed), size)]


def boot(root: str, request: "PodRequest") -> bytes:
    """What a client would send to a node that has no runner, with `keep`, the pod's init, as its one request."""
    first = json.dumps({"do": "keep", **request}).encode()
    return bootstrap.greeting(root) + bootstrap.block(first) + bootstrap.bundle()
