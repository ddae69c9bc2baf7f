"""The shared-memory protocol of send and receive on one node.

A sender offers a message. Its receiver takes offers into a private list, so tags can be matched in
any order, and grants its one inbox to one matched message at a time. The sender then streams the
message through that inbox. So memory does not grow with messages, and hardly with pairs of ranks.
Every word but the count of news has one writer.
"""

import functools
import math
from collections import deque
from collections.abc import Callable

from shmd_client import native
from shmd_client.distributed.driver import Driver
from shmd_client.distributed.p2p.matching import Matching, Offer
from shmd_client.distributed.p2p.message import Message
from shmd_client.distributed.peers import Liveness
from shmd_client.distributed.views import View
from shmd_client.process.clock import Deadline
from shmd_client.process.interrupts import if_free
from shmd_protos.errors import InvalidRequest, PeerDied

load, store = native.core.load, native.core.store

_CHUNK, _CHUNKS = 128 << 10, 4
# A rank's box starts with these words, then has an offer for each sender, and then the chunks.
_NEWS, _WAKEUP, _WRITTEN, _OFFERS = 0, 8, 128, 384
_READ, _GRANT, _EXPECTED, _EXPECTED_SIGNATURE = range(256, 288, 8)
_POSTED, _TAKEN, _TAG, _NBYTES, _SIGNATURE = range(0, 40, 8)
_OFFER = 128

# How often to look for peers that have gone.
_LOOK_SECONDS = 0.05
# Most messages are waited for at once. The group's thread leaves them that long to their caller.
_HEAD_START = 0.001


class Queues(Driver):
    """Any thread may post a message and wait for it. The one that has the turn moves them all."""

    def __init__(self, liveness: Liveness, index: int, address: int, memory: object) -> None:
        super().__init__("shmd-p2p", _HEAD_START)
        self._liveness, self._index, self._memory = liveness, index, memory
        self._size = size = len(liveness.members)
        self._boxes = range(address, address + self.footprint(size), self.footprint(size) // size)
        self._box = self._boxes[index]
        # A message is in `_added` until the next step, and then in `_pending` until it finishes.
        self._added: deque[tuple[Message, BaseException | None]] = deque()
        self._pending: dict[Message, None] = {}
        # Sends not yet offered, by receiver. Then offered ones, by receiver and grant.
        self._sends: dict[int, deque[Message]] = {}
        self._offered: dict[int, dict[int, Message]] = {}
        self._matching = Matching[Message]()
        self._arriving: tuple[Message, Offer] | None = None
        self._broken = False
        self._next_look = Deadline(0)
        # Once the group is being destroyed, the messages that have not finished by then fail.
        self.closing = Deadline(math.inf)

    @staticmethod
    def footprint(size: int) -> int:
        return size * (_OFFERS + size * _OFFER + _CHUNKS * _CHUNK)

    def post(self, message: Message) -> None:
        if not self.in_callback():
            self.guard.check()
        message.deliver = functools.partial(self.guard.run, self._deliver)
        self.add(message)
        self.wake()

    def add(self, message: Message, given_up: BaseException | None = None) -> None:
        """Adding a message again, with an error, fails it unless its peer knows of it by then."""
        self._added.append((message, given_up))
        self._tell(self._index)

    def is_busy(self) -> bool:
        return bool(self._added or self._pending)

    def drain(self, enough: Callable[[], bool] = bool, timeout: float = math.inf) -> None:
        deadline, news, wakeup = Deadline(timeout), self._box + _NEWS, self._box + _WAKEUP
        while True:
            seen = load(news)
            self.step()
            if enough() or not self.is_busy():
                return
            if self.closing.expired:
                self._fail_all(InvalidRequest("the group was closed before this finished"))
            elif deadline.expired:
                return
            elif self._next_look.expired:
                self._next_look = Deadline(_LOOK_SECONDS)
                self.fail_absent_peers()
            else:
                seconds = min(_LOOK_SECONDS, deadline.left)
                native.core.wait_while(news, seen, wakeup, seconds, bool, None)

    def step(self) -> None:
        """Do what can be done now. If that leaves more to do, there is news."""
        if self._broken:
            self._fail_all(InvalidRequest("an interrupted send or recv has broken the group"))
            return
        try:
            self._admit()
            for peer in list(self._sends):
                self._offer(peer)
            for peer in list(self._offered):
                self._write(peer)
            self._read()
            if self._matching.wanted and not self._arriving:
                self._grant()
        except BaseException:
            # Ctrl-C between two stores. Carrying on could deliver the wrong bytes.
            self._broken = True
            self._liveness.leave()
            raise

    def fail_absent_peers(self) -> None:
        """Fail every message that needs a rank that has gone."""
        others = set(range(self._size)) - {self._index}
        needed = {message.peer for message in self._pending} | self._matching.senders()
        suspects = others if None in needed else others & needed
        gone = {index for index in suspects if self._liveness.is_gone(index)}
        if not gone:
            return
        # A rank may do its part and then exit. Its last chunks are in the inbox.
        self._read()
        self._matching.forget(gone)
        # One that has left in good order does not stop the others from sending.
        hopeless = gone == others or any(self._liveness.has_died(index) for index in gone)
        for message in list(self._pending):
            if message.peer in gone or (message.peer is None and hopeless):
                reason = self._liveness.absence(gone if message.peer is None else [message.peer])
                self._end(message, PeerDied(f"{message.operation} cannot finish: {reason}"))

    def _deliver(self, message: Message, timeout: float) -> None:
        try:
            if not if_free(self.turn, lambda: self.drain(message.is_completed, timeout)):
                message.sleep(timeout)
            if not message.is_completed():
                raise message.timed_out(timeout)
        except BaseException as error:
            # Otherwise a receive that its caller has given up would swallow the next message.
            self.add(message, given_up=error)
            raise

    def _fail_all(self, error: BaseException) -> None:
        self._admit()
        for message in list(self._pending):
            self._end(message, error)

    def _admit(self) -> None:
        while self._added:
            message, given_up = self._added[0]
            if not given_up:
                self._pending[message] = None
            self._added.popleft()
            if given_up:
                if self._withdraw(message):
                    self._finish(message, given_up)
            elif message.operation == "send" and message.peer is not None:
                self._sends.setdefault(message.peer, deque()).append(message)
            else:
                self._matching.add_receive(message, message.tag % 2**64, message.peer)

    def _withdraw(self, message: Message) -> bool:
        """Takes a message back. False if that is too late, because its peer knows of it."""
        peer = message.peer
        if peer is None or message.operation != "send":
            return self._matching.withdraw(message, message.tag % 2**64, peer)
        if message.grant or message not in self._sends.get(peer, ()):
            return False
        self._sends[peer].remove(message)
        return True

    def _end(self, message: Message, error: BaseException) -> None:
        if not self._withdraw(message) and message.peer in self._offered:
            self._offered[message.peer].pop(message.grant, None)
        if self._arriving and self._arriving[0] is message:
            store(self._box + _READ, load(self._box + _WRITTEN))
            self._arriving = None
            self._tell(self._index)
        self._finish(message, error)

    def _finish(self, message: Message, error: BaseException | None) -> None:
        del self._pending[message]
        self.finish(message, error)

    def _tell(self, index: int) -> None:
        native.core.add(self._boxes[index] + _NEWS, 1)
        native.core.notify(self._boxes[index] + _WAKEUP)

    def _chunk(self, box: int, number: int) -> View:
        return View(box + _OFFERS + self._size * _OFFER, number % _CHUNKS * _CHUNK, _CHUNK)

    def _offer(self, peer: int) -> None:
        waiting = self._sends[peer]
        slot = self._boxes[peer] + _OFFERS + self._index * _OFFER
        serial = load(slot + _POSTED) + 1
        if waiting and load(slot + _TAKEN) == serial - 1:
            message = waiting.popleft()
            store(slot + _TAG, message.tag % 2**64)
            store(slot + _NBYTES, message.description[0])
            store(slot + _SIGNATURE, message.description[1])
            message.grant = serial * self._size + self._index
            self._offered.setdefault(peer, {})[message.grant] = message
            store(slot + _POSTED, serial)
            self._tell(peer)
        if not waiting:
            del self._sends[peer]

    def _grant(self) -> None:
        """Takes the new offers, and gives the inbox to the first one that has a receive."""
        box = self._box
        for sender in range(self._size):
            slot = box + _OFFERS + sender * _OFFER
            if (serial := load(slot + _POSTED)) != load(slot + _TAKEN):
                fields = (load(slot + _TAG), load(slot + _NBYTES), load(slot + _SIGNATURE))
                self._matching.add_offer(Offer(sender, serial, *fields))
                store(slot + _TAKEN, serial)
                self._tell(sender)
        if pair := self._matching.take():
            message, offer = self._arriving = pair
            message.peer = message.source = offer.sender
            store(box + _EXPECTED, message.description[0])
            store(box + _EXPECTED_SIGNATURE, message.description[1])
            store(box + _GRANT, offer.serial * self._size + offer.sender)
            self._tell(offer.sender)

    def _write(self, peer: int) -> None:
        box, offered = self._boxes[peer], self._offered[peer]
        if not offered:
            del self._offered[peer]
        if not (message := offered.get(load(box + _GRANT))):
            return
        error = message.compare(peer, (load(box + _EXPECTED), load(box + _EXPECTED_SIGNATURE)))
        # An empty or refused message is one chunk with nothing in it.
        while (written := load(box + _WRITTEN)) - load(box + _READ) < _CHUNKS:
            if not error:
                part = message.view.part(message.moved, _CHUNK)
                native.core.copy_view(self._chunk(box, written), part)
            message.moved += _CHUNK
            store(box + _WRITTEN, written + 1)
            self._tell(peer)
            if error or message.moved >= message.view.nbytes:
                del offered[message.grant]
                self._finish(message, error)
                return

    def _read(self) -> None:
        if not self._arriving:
            return
        (message, offer), box = self._arriving, self._box
        error = message.compare(offer.sender, (offer.nbytes, offer.signature))
        while (read := load(box + _READ)) < load(box + _WRITTEN):
            if not error:
                part = message.view.part(message.moved, _CHUNK)
                native.core.copy_view(part, self._chunk(box, read))
            message.moved += _CHUNK
            store(box + _READ, read + 1)
            if error or message.moved >= message.view.nbytes:
                self._arriving = None
                self._finish(message, error)
                return
            self._tell(offer.sender)
