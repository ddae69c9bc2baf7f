"""The shared-memory protocol of send and receive on one node.

A sender offers a message. Its receiver takes offers into a private list, so tags can be matched in
any order, and grants its one inbox to one matched message at a time. The sender then streams the
message through that inbox. So memory does not grow with messages, and hardly with pairs of ranks.
Every word but the count of news has one writer.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

import torch

from shmd_client import native
from shmd_client.distributed import calls
from shmd_client.distributed.p2p.matching import Matching, Offer
from shmd_client.distributed.peers import Liveness
from shmd_client.distributed.runner import refuse_if_interrupting
from shmd_client.distributed.views import View, view_of
from shmd_client.distributed.work import PendingWork
from shmd_client.process.interrupts import if_free
from shmd_protos.errors import InvalidRequest, PeerDied, Timeout
from shmd_protos.units import format_duration

_CHUNK, _CHUNKS = 128 << 10, 4
# A rank's box starts with these words, then has an offer for each sender, and then the chunks.
_NEWS, _WAKEUP, _WRITTEN, _OFFERS = 0, 8, 128, 384
_READ, _GRANT, _EXPECTED, _EXPECTED_SIGNATURE = range(256, 288, 8)
_POSTED, _TAKEN, _TAG, _NBYTES, _SIGNATURE = range(0, 40, 8)
_OFFER = 128

# How often to look for peers that have gone.
_LOOK_SECONDS = 0.05
# Most messages are waited for at once. The background thread leaves them that long to their caller.
_HEAD_START = 0.001


class Message(PendingWork):
    """A send or a receive. `peer` is None in a receive from any rank."""

    # The bytes so far.
    moved = 0
    # Once a send is offered: the number that its receiver stores when it grants it the inbox.
    grant = 0
    # Set by the progress thread's `post`, since a thread that waits moves the messages itself.
    deliver: Callable[["Message", float], None]

    def __init__(
        self, operation: str, tensor: torch.Tensor, peer: int | None, tag: int, timeout: float
    ) -> None:
        super().__init__(operation, [tensor], timeout)
        self.view = view_of(tensor, operation == "recv")
        self.signature = calls.signature("send", tensor.dtype)
        self.peer, self.tag = peer, tag % 2**64

    def _advance(self, timeout: float) -> None:
        self.deliver(self, timeout)


class Queues:
    """One thread at a time may use it, except where a method says otherwise."""

    def __init__(self, liveness: Liveness, index: int, address: int, memory: object) -> None:
        self.liveness, self._index, self._memory = liveness, index, memory
        self._size = size = len(liveness.members)
        self._boxes = range(address, address + self.footprint(size), self.footprint(size) // size)
        # A message is in `_added` until the next step, and then in `_pending` until it finishes.
        self._added: deque[Message] = deque()
        self._pending: dict[Message, None] = {}
        # Sends not yet offered, by receiver. Then offered ones, by receiver and grant.
        self._sends: dict[int, deque[Message]] = {}
        self._offered: dict[int, dict[int, Message]] = {}
        self._matching = Matching[Message]()
        self._given_up: list[tuple[Message, BaseException]] = []
        self._arriving: tuple[Message, Offer] | None = None
        self._load, self._store = native.core.load, native.core.store

    @staticmethod
    def footprint(size: int) -> int:
        return size * (_OFFERS + size * _OFFER + _CHUNKS * _CHUNK)

    @property
    def busy(self) -> bool:
        return bool(self._added or self._pending)

    def add(self, message: Message) -> None:
        """Any thread may call this."""
        self._added.append(message)
        self._tell(self._index)

    def news(self) -> int:
        """A number that changes whenever there may be more to do."""
        return self._load(self._boxes[self._index] + _NEWS)

    def await_news(self, seen: int, timeout: float) -> None:
        box = self._boxes[self._index]
        native.core.wait_while(box + _NEWS, seen, box + _WAKEUP, timeout, lambda: None)

    def step(self) -> None:
        """Do what can be done now. If that leaves more to do, there is news."""
        self._admit()
        while self._given_up:
            message, error = self._given_up.pop()
            self._admit()  # it may have been added since
            if self._withdraw(message):
                self._finish(message, error)
        for peer in list(self._sends):
            self._offer(peer)
        for peer in list(self._offered):
            self._write(peer)
        if self._arriving:
            self._read(*self._arriving)
        if self._matching.wanted and not self._arriving:
            self._take_offers()
            self._grant()

    def fail_absent_peers(self) -> None:
        """Fail every message that needs a rank that has gone."""
        others = set(range(self._size)) - {self._index}
        needed = {message.peer for message in self._pending} | self._matching.senders()
        suspects = others if None in needed else others & needed
        gone = {index for index in suspects if self.liveness.is_gone(index)}
        if not gone:
            return
        # A rank may do its part and then exit. Its last chunks are in the inbox.
        if self._arriving:
            self._read(*self._arriving)
        self._matching.forget(gone)
        # One that has left in good order does not stop the others from sending.
        hopeless = gone == others or any(self.liveness.has_died(index) for index in gone)
        for message in list(self._pending):
            if message.peer in gone or (message.peer is None and hopeless):
                reason = self.liveness.absence(gone if message.peer is None else [message.peer])
                self._end(message, PeerDied(f"{message.operation} cannot finish: {reason}"))

    def give_up(self, message: Message, error: BaseException) -> None:
        """Any thread may call this. The message fails at the next step, if no peer knows of it."""
        self._given_up.append((message, error))
        self._tell(self._index)

    def fail_all(self, error: BaseException) -> None:
        self._admit()
        for message in list(self._pending):
            self._end(message, error)

    def _admit(self) -> None:
        while self._added:
            message = self._added[0]
            self._pending[message] = None
            self._added.popleft()
            if message.operation == "send":
                assert message.peer is not None
                self._sends.setdefault(message.peer, deque()).append(message)
            else:
                self._matching.add_receive(message, message.tag, message.peer)

    def _withdraw(self, message: Message) -> bool:
        """Takes a message back. False if that is too late, because its peer knows of it."""
        peer = message.peer
        if peer is None or message.operation != "send":
            return self._matching.withdraw(message, message.tag, peer)
        if message.grant or message not in self._sends.get(peer, ()):
            return False
        self._sends[peer].remove(message)
        return True

    def _end(self, message: Message, error: BaseException) -> None:
        if not self._withdraw(message) and message.peer in self._offered:
            self._offered[message.peer].pop(message.grant, None)
        if self._arriving and self._arriving[0] is message:
            box = self._boxes[self._index]
            self._store(box + _READ, self._load(box + _WRITTEN))
            self._arriving = None
            self._tell(self._index)
        self._finish(message, error)

    def _finish(self, message: Message, error: BaseException | None) -> None:
        del self._pending[message]
        message.finish(error)

    def _tell(self, index: int) -> None:
        native.core.add(self._boxes[index] + _NEWS, 1)
        native.core.notify(self._boxes[index] + _WAKEUP)

    def _chunk(self, box: int, number: int) -> View:
        return View(box + _OFFERS + self._size * _OFFER, number % _CHUNKS * _CHUNK, _CHUNK)

    def _offer(self, peer: int) -> None:
        load, store, waiting = self._load, self._store, self._sends[peer]
        slot = self._boxes[peer] + _OFFERS + self._index * _OFFER
        serial = load(slot + _POSTED) + 1
        if waiting and load(slot + _TAKEN) == serial - 1:
            message = waiting.popleft()
            store(slot + _TAG, message.tag)
            store(slot + _NBYTES, message.view.nbytes)
            store(slot + _SIGNATURE, message.signature)
            message.grant = serial * self._size + self._index
            self._offered.setdefault(peer, {})[message.grant] = message
            store(slot + _POSTED, serial)
            self._tell(peer)
        if not waiting:
            del self._sends[peer]

    def _take_offers(self) -> None:
        load = self._load
        for sender in range(self._size):
            slot = self._boxes[self._index] + _OFFERS + sender * _OFFER
            serial = load(slot + _POSTED)
            if serial != load(slot + _TAKEN):
                fields = (load(slot + _TAG), load(slot + _NBYTES), load(slot + _SIGNATURE))
                self._matching.add_offer(Offer(sender, serial, *fields))
                self._store(slot + _TAKEN, serial)
                self._tell(sender)

    def _grant(self) -> None:
        if pair := self._matching.take():
            message, offer = self._arriving = pair
            message.peer = message.source = offer.sender
            box = self._boxes[self._index]
            self._store(box + _EXPECTED, message.view.nbytes)
            self._store(box + _EXPECTED_SIGNATURE, message.signature)
            self._store(box + _GRANT, offer.serial * self._size + offer.sender)
            self._tell(offer.sender)

    def _write(self, peer: int) -> None:
        load, box, offered = self._load, self._boxes[peer], self._offered[peer]
        if not offered:
            del self._offered[peer]
            return
        message = offered.get(load(box + _GRANT))
        if message is None:
            return
        expected = (load(box + _EXPECTED), load(box + _EXPECTED_SIGNATURE))
        given, members = (message.view.nbytes, message.signature), self.liveness.members
        error = calls.compare_message(members[self._index], given, members[peer], expected)
        # An empty or refused message is one chunk with nothing in it.
        while (written := load(box + _WRITTEN)) - load(box + _READ) < _CHUNKS:
            if not error:
                part = message.view.part(message.moved, _CHUNK)
                native.core.copy_view(self._chunk(box, written), part)
            message.moved += _CHUNK
            self._store(box + _WRITTEN, written + 1)
            self._tell(peer)
            if error or message.moved >= message.view.nbytes:
                del offered[message.grant]
                self._finish(message, error)
                return

    def _read(self, message: Message, offer: Offer) -> None:
        load, box = self._load, self._boxes[self._index]
        given, expected = (offer.nbytes, offer.signature), (message.view.nbytes, message.signature)
        members = self.liveness.members
        error = calls.compare_message(members[offer.sender], given, members[self._index], expected)
        while (read := load(box + _READ)) < load(box + _WRITTEN):
            if not error:
                part = message.view.part(message.moved, _CHUNK)
                native.core.copy_view(part, self._chunk(box, read))
            message.moved += _CHUNK
            self._store(box + _READ, read + 1)
            if error or message.moved >= message.view.nbytes:
                self._arriving = None
                self._finish(message, error)
                return
            self._tell(offer.sender)


class ProgressThread:
    """Drives the queues: from a thread that is waiting, or else from one of its own."""

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._driving = threading.Lock()
        self._wanted = threading.Event()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        # Whether it is our own thread that is driving.
        self._serving = False
        self._closing = math.inf
        self._looked = 0.0
        self._broken = False

    def post(self, message: Message) -> Message:
        self._check_reentry()
        message.deliver = self._deliver
        self._queues.add(message)
        if not self._wanted.is_set():
            with self._starting:
                if self._thread is None:
                    thread = threading.Thread(target=self._serve, name="shmd-p2p", daemon=True)
                    thread.start()
                    self._thread = thread
                self._wanted.set()
        return message

    def close(self, deadline: float) -> None:
        """Messages that have not finished by then fail."""
        self._closing = deadline
        self._wanted.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _check_reentry(self) -> None:
        if (self._driving.locked() and not self._serving) or self._starting.locked():
            refuse_if_interrupting()

    def _deliver(self, message: Message, timeout: float) -> None:
        self._check_reentry()
        deadline = time.monotonic() + timeout
        try:
            # Never block for the lock: its holder may be waiting for some other message.
            if not if_free(self._driving, lambda: self._drive(message.is_completed, deadline)):
                message.sleep(timeout)
            if not message.is_completed():
                members, peer = self._queues.liveness.members, message.peer
                raise Timeout(
                    f"{message.operation} reached its timeout of {format_duration(timeout)} "
                    f"waiting for {'any rank' if peer is None else members[peer]}"
                )
        except BaseException as error:
            # Otherwise a receive that its caller has given up would swallow the next message.
            self._queues.give_up(message, error)
            raise

    def _drive(self, enough: Callable[[], bool], deadline: float) -> None:
        queues = self._queues
        while True:
            seen = queues.news()
            if self._broken:
                queues.fail_all(InvalidRequest("an interrupted send or recv has broken the group"))
            else:
                self._step()
            if enough():
                return
            now = time.monotonic()
            if now >= self._closing:
                queues.fail_all(InvalidRequest("the group was closed before this finished"))
            elif now >= deadline:
                return
            elif now >= self._looked + _LOOK_SECONDS:
                self._looked = now
                queues.fail_absent_peers()
            else:
                queues.await_news(seen, min(_LOOK_SECONDS, deadline - now))

    def _step(self) -> None:
        try:
            self._queues.step()
        except BaseException:
            # Ctrl-C between two stores. Carrying on could deliver the wrong bytes.
            self._broken = True
            self._queues.liveness.leave()
            raise

    def _serve(self) -> None:
        while self._closing == math.inf or self._queues.busy:
            if self._closing == math.inf:
                self._wanted.wait()
            time.sleep(_HEAD_START)
            self._wanted.clear()
            with self._driving:
                self._serving = True
                if self._queues.busy:
                    self._drive(lambda: not self._queues.busy, math.inf)
                self._serving = False
