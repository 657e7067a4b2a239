"""The link over which one node gives another a snapshot."""

import os
import threading

import pytest

from farcast.runner.agent import peer_copy
from farcast.runner.protocol import manifest as manifests
from farcast.runner.protocol.wire import Wire
from farcast.runner.shared.objects import Objects

CONTENT = b"0123456789" * 60_000


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A snapshot of one file in several pieces, and the port on which it is served with the token `right`."""
    monkeypatch.setattr(manifests, "PIECE", 2**18)
    (tmp_path / "file").write_bytes(CONTENT)
    with open(tmp_path / "file", "rb") as file:
        digest = manifests.digest_of_file(file.fileno(), len(CONTENT))
    holder, encoded = Objects(str(tmp_path / "holder")), manifests.encode({b"file": b"644 %s 600000" % digest.encode()})
    with holder.new_pack() as pack:
        pack.expect(digest, len(CONTENT))
        pack.write(CONTENT)
    holder.add_manifest(snapshot := manifests.digest_of(encoded), encoded)
    down, up = os.pipe(), os.pipe()
    client = Wire(up[0], down[1])
    arguments = (Wire(down[0], up[1]), lambda: holder, "right", [20000, 29999], [snapshot])
    server = threading.Thread(target=peer_copy.serve, args=arguments, daemon=True)
    server.start()
    yield snapshot, digest, client.receive()[0]["port"]
    client.send({})
    server.join()
    for descriptor in (*down, *up):
        os.close(descriptor)


def test_only_a_node_with_the_token_gets_the_files(served, tmp_path):
    snapshot, digest, port = served
    objects = Objects(str(tmp_path / "fetcher"))
    with pytest.raises(OSError, match=f"port {port}"):
        peer_copy.fetch(objects, ["127.0.0.1"], port, "wrong", [snapshot])
    assert objects.is_empty()
    peer_copy.fetch(objects, ["127.0.0.1"], port, "right", [snapshot])
    objects.refresh()
    assert objects.has_manifest(snapshot)
    assert b"".join(objects.read(digest)) == CONTENT
    objects.close()
