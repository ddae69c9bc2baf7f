"""The descriptor socket by hand, as a client in another language would use it."""

import socket

from shmd_protos.framing import close_all, receive_packet, send_packet
from shmd_protos.v1 import descriptors_pb2 as wire


class Caller:
    """It is a live client for as long as it is open, since it keeps the presence lease."""

    def __init__(self, address, hello=True):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(20)
        self.socket.connect(f"{address}/descriptors.sock")
        self.descriptors = []
        if hello:
            welcome = self.call(hello=wire.Hello()).welcome
            self.token, self.reply_to = welcome.token, welcome.reply_to
            self.metadata = [("shmd-token", self.token)]

    def send(self, *files, **call):
        send_packet(self.socket, wire.DescriptorRequest(**call).SerializeToString(), files)

    def receive(self):
        data, descriptors = receive_packet(self.socket)
        self.descriptors += descriptors
        return wire.DescriptorReply.FromString(data) if data else None

    def call(self, *files, **call):
        self.send(*files, **call)
        return self.receive()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        close_all(self.descriptors)
        self.socket.close()
