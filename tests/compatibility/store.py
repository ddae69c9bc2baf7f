"""Stands in for systemd's descriptor store, and turns what it holds into JSON and back.

It knows only files and sockets, so a sample is the parked layout exactly as its release wrote it.
As a program: `store.py SAMPLE COMMAND...` runs the command with the sample's descriptors.
"""

import base64
import contextlib
import fcntl
import json
import os
import socket
import stat
import sys
import threading
import zlib
from pathlib import Path

from shmd_protos.framing import close_all, receive_packet, send_packet
from shmd_protos.system import memfd
from shmd_protos.v1 import records_pb2 as records

_FIRST_PASSED = 3


@contextlib.contextmanager
def listening(path):
    """Yields the descriptors that are stored through the socket `path`, by name."""
    held = {}

    def serve():
        while (message := receive_packet(manager))[0]:
            fields = dict(line.split("=", 1) for line in message[0].decode().split("\n"))
            if "FDNAME" in fields and fields["FDNAME"] in held:
                os.close(held.pop(fields["FDNAME"]))
            if "FDSTORE" in fields:
                held[fields["FDNAME"]] = message[1].pop()
            close_all(message[1])

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(path))
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield held
        finally:
            manager.sendto(b"", str(path))
            thread.join(20)
            close_all(held.values())


def dump(descriptor):
    """Empties a socket's queue."""
    status = os.fstat(descriptor)
    if not stat.S_ISSOCK(status.st_mode):
        seals = fcntl.fcntl(descriptor, memfd.F_GET_SEALS)
        return {"file": _text(os.pread(descriptor, status.st_size, 0)), "seals": seals}
    packets = []
    with socket.socket(fileno=os.dup(descriptor)) as queue, contextlib.suppress(BlockingIOError):
        while (packet := receive_packet(queue, flags=socket.MSG_DONTWAIT))[0]:
            packets.append({"data": _text(packet[0]), "descriptors": list(map(dump, packet[1]))})
            close_all(packet[1])
    return {"packets": packets}


def restore(node):
    if "file" in node:
        descriptor = memfd.create("shmd")
        os.write(descriptor, _bytes(node["file"]))
        fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, node["seals"])
        return descriptor
    reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with writer:
        for packet in node["packets"]:
            descriptors = list(map(restore, packet["descriptors"]))
            send_packet(writer, _bytes(packet["data"]), descriptors)
            close_all(descriptors)
    return reader.detach()


def edit_records(stored, edit):
    """Call `edit` on each of the keeper's records, in place."""
    file = stored["shmd-parked-1"]["packets"][0]["descriptors"][0]
    batch = records.Batch.FromString(_bytes(file["file"]))
    for change in batch.changes:
        record = records.Record.FromString(change.record)
        edit(record)
        change.record = record.SerializeToString()
    file["file"] = _text(batch.SerializeToString())


def _text(data):
    return base64.b64encode(zlib.compress(data, 9)).decode()


def _bytes(text):
    return zlib.decompress(base64.b64decode(text))


def main(path, *command):
    sample = json.loads(Path(path).read_text())
    stored = sample["store"]
    if sample["uid"] != os.geteuid():
        edit_records(stored, lambda record: setattr(record, "uid", os.geteuid()))
    for number, node in enumerate(stored.values(), _FIRST_PASSED):
        os.dup2(restore(node), number)
        os.set_inheritable(number, True)
    passed = {"LISTEN_PID": str(os.getpid()), "LISTEN_FDNAMES": ":".join(stored)}
    os.execve(command[0], command, {**os.environ, **passed, "LISTEN_FDS": str(len(stored))})


if __name__ == "__main__":
    main(*sys.argv[1:])
