"""Drives the message queues: from a thread that is waiting, or else from the progress thread."""

import math
import threading
import time
from collections.abc import Callable

from shmd_client.distributed.p2p.queues import Message, Queues
from shmd_client.transport.locking import if_free
from shmd_protos.errors import InvalidRequest, Timeout
from shmd_protos.units import format_duration

# How often to look for peers that have gone.
_LOOK_SECONDS = 0.05
# Most messages are waited for at once. The background thread leaves them that long to their caller.
_HEAD_START = 0.001


class ProgressThread:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._driving = threading.Lock()
        self._wanted = threading.Event()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._closing = math.inf
        self._looked = 0.0
        self._broken = False

    def post(self, message: Message) -> Message:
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

    def _deliver(self, message: Message, timeout: float) -> None:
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
                if self._queues.busy:
                    self._drive(lambda: not self._queues.busy, math.inf)
