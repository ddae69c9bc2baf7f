"""Keeps a mailbox moving: in a thread that waits for a message, or else in the background."""

import math
import threading
import time

import torch

from shmd_client import native
from shmd_client.distributed import calls
from shmd_client.distributed.mailbox import Mailbox, Message
from shmd_client.distributed.views import View
from shmd_client.distributed.work import PendingWork
from shmd_protos.errors import InvalidRequest, Timeout
from shmd_protos.units import format_duration

_LOOK_SECONDS = 0.05
# Most messages are waited for at once. The background thread leaves them that long to their caller.
_HEAD_START = 0.001


class Courier:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._driving = threading.Lock()
        self._wanted = threading.Event()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._closing = math.inf
        self._looked = 0.0

    def post(
        self,
        operation: str,
        tensor: torch.Tensor,
        view: View,
        peer: int | None,
        tag: int,
        timeout: float,
    ) -> PendingWork:
        work = _Delivery(self, operation, tensor, timeout)
        message = Message(work, view, calls.signature("send", tensor.dtype), peer, tag % 2**64)
        (self._mailbox.sends if operation == "send" else self._mailbox.receives).append(message)
        native.core.post_news(self._mailbox.news)
        if not self._wanted.is_set():
            self._start()
            self._wanted.set()
        return work

    def close(self, deadline: float) -> None:
        """Messages that have not finished by then fail."""
        self._closing = deadline
        self._wanted.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def deliver(self, work: PendingWork, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            while not work.is_completed():
                if time.monotonic() >= deadline:
                    raise Timeout(
                        f"{work.operation} reached its timeout of {format_duration(timeout)} "
                        f"waiting for {self._mailbox.peer_of(work)}"
                    )
                if not self._drive(work, deadline):
                    work.sleep(_HEAD_START)
        except BaseException as error:
            # Or a receive that its caller has given up would swallow the next message.
            self._mailbox.give_up(work, error)
            raise

    def _drive(self, work: PendingWork | None, deadline: float) -> bool:
        """Move every message until `work`, or all, have finished. False if another thread is."""
        if self._driving.locked():
            return False
        mailbox, core = self._mailbox, native.core
        with self._driving:
            while True:
                seen = core.load_word(mailbox.news)
                mailbox.step()
                if work.is_completed() if work else not mailbox.busy:
                    return True
                now = time.monotonic()
                if now >= self._closing:
                    mailbox.fail_all(InvalidRequest("the group was closed before this finished"))
                elif now >= deadline:
                    return True
                elif now >= self._looked + _LOOK_SECONDS:
                    self._looked = now
                    mailbox.drop_the_absent()
                else:
                    core.await_news(mailbox.news, seen, min(_LOOK_SECONDS, deadline - now))

    def _start(self) -> None:
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="shmd-mail", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        while self._closing == math.inf or self._mailbox.busy:
            if self._closing == math.inf:
                self._wanted.wait()
            time.sleep(_HEAD_START)
            self._wanted.clear()
            if self._mailbox.busy and not self._drive(None, math.inf):
                self._wanted.set()


class _Delivery(PendingWork):
    def __init__(
        self, courier: Courier, operation: str, tensor: torch.Tensor, timeout: float
    ) -> None:
        super().__init__(operation, [tensor])
        self._courier, self._timeout = courier, timeout

    def _advance(self, timeout: float) -> None:
        self._courier.deliver(self, self._timeout if timeout == math.inf else timeout)
