"""The agent's file transfers: contents in, outputs out."""

from __future__ import annotations

from farcast.runner.protocol.wire import CHUNK, widen_pipe
from farcast.runner.storage import outputs
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from farcast.runner.protocol.wire import Wire
    from farcast.runner.shared.objects import Objects
    from farcast.runner.storage.root import JobFolder


def receive_pack(wire: Wire, objects: Objects, contents: Sequence[tuple[str, int]]) -> None:
    """The pack is kept only if the client then vouches that no file changed while it was read."""
    with objects.new_pack() as pack:
        for digest, size in contents:
            pack.expect(digest, size)
        if pack.lacking > CHUNK:
            widen_pipe(0)
        while pack.lacking:
            pack.write(wire.receive()[1])
        if wire.receive()[0] != {"intact": True}:
            raise NodeError("the upload was abandoned")


def send_outputs(wire: Wire, paths: list[tuple[str, int, int]], beat: Callable[[], None]) -> list[int]:
    """Sends each file from an offset up to its size, back to back. Returns each whole file's CRC-32."""
    import zlib

    widen_pipe(1)
    checksums, batch = [], bytearray()
    for path, start, size in paths:
        checksum = done = 0
        with open(path, "rb", buffering=0) as file:
            while done < size:
                data = file.read(min(CHUNK, (start if done < start else size) - done))
                if not data:
                    raise NodeError(f"{path} shrank while it was being fetched. Fetch it again.")
                beat()
                checksum = zlib.crc32(data, checksum)
                if done >= start and not batch and len(data) == CHUNK:
                    wire.send({"more": True}, data)
                elif done >= start:
                    batch += data
                    if len(batch) >= CHUNK // 4:
                        wire.send({"more": True}, batch)
                        batch = bytearray()
                done += len(data)
        checksums.append(checksum)
    wire.send({"more": True}, batch)
    return checksums


def chosen_outputs(folder: JobFolder, wanted: Sequence[tuple[int, str, int]]) -> list[tuple[str, int, int]]:
    """`wanted` holds an output's number, a name in it and an offset. Only listed files can be asked for."""
    listed = {(entry[0], entry[1]): (path, entry[3]) for path, entry in outputs.listing(folder)}
    try:
        return [(listed[number, name][0], start, listed[number, name][1]) for number, name, start in wanted]
    except KeyError as missing:
        raise NodeError(f"the output {missing.args[0][1]} is no longer in {folder.path}.") from None
