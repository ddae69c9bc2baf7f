"""Takes a group's ranks through the steps of one call, and makes a failure in one fail them all.

A collective would not do. It times out during a long build, and when a rank dies gloo's error names
an address, and only in some ranks. So a thread of each rank reports to rank 0 a few times a second,
and rank 0 answers with every rank's result, or who is still working, or who has failed.
"""

import contextlib
import json
import logging
import math
import os
import queue
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
import torch.distributed as dist

from shmd_client.distributed import gloo
from shmd_client.distributed.group import Group
from shmd_client.memory import segments
from shmd_client.process.clock import Deadline
from shmd_client.spread import routes
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest, PeerDied, ShmdError, Timeout, from_status
from shmd_protos.units import format_duration

log = logging.getLogger("shmd")

# Every backend takes this tag and the next two, and they are far from those that programs use.
TAG = (1 << 30) - 7000

_PULSE_SECONDS = 0.2
# How long a rank that was interrupted, or has run out of time, stays to tell the others.
_GRACE_SECONDS = 3.0
# A message's length and beginning travel in a frame of this size, and the rest in a second one.
_FRAME = 1024
_MAX_TEXT = 2000

# A rank may be silent for the group's timeout, or for ever while it runs the user's code, which may
# hold the GIL. Rank 0 does that in a long step, and every rank in the last.
Step = Literal["brief", "long", "last"]
# Has one of the keys "result", "doing" and "failure".
Report = dict[str, Any]

_latest: "weakref.WeakKeyDictionary[dist.ProcessGroup, weakref.ref[Reports]]"
_latest = weakref.WeakKeyDictionary()


class Reports:
    """One call's reports.

    Leaving the `with` block ends the last step, or passes an exception to the other ranks.
    """

    _thread: threading.Thread

    def __init__(self, group: dist.ProcessGroup) -> None:
        if not isinstance(group, dist.ProcessGroup) or group not in torch_private.finished_groups:
            raise InvalidRequest(
                "group is a torch.distributed process group that has this rank in it and has not "
                f"been destroyed, not {group!r}"
            )
        self.group, self.index = group, group.rank()
        # What messages call each rank, and the call.
        self.titles = [f"rank {rank}" for rank in dist.get_process_group_ranks(group)]
        self.titles[self.index] += f" (pid {os.getpid()} on {os.uname().nodename})"
        self.subject = "The call"
        # What this rank is working on, and what it last heard that another is.
        self.doing: Callable[[], str] = lambda: "working"
        self.heard = "waiting for the other ranks"
        # This is called on another thread, once every rank knows of a failure.
        self.on_failure: Callable[[], None] | None = None
        self._steps: queue.SimpleQueue[Step] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._begun = self._left = self._has_raised = False
        self._own_failure: Report | None = None
        self._verdict: Report | None = None

    def __enter__(self) -> "Reports":
        before = _latest.get(self.group, lambda: None)()
        if before and not before._left:
            raise InvalidRequest(
                "this process is already in a load or records with this group. One inside `build` "
                "takes no group, as only one rank runs that."
            )
        # A call that was interrupted may still be telling the others.
        earlier = before._thread if before else None
        self._thread = threading.Thread(
            target=self._serve, args=(earlier,), name="shmd-reports", daemon=True
        )
        self._thread.start()
        _latest[self.group] = weakref.ref(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self.gather(None)
                self._thread.join()
            else:
                self._give_up(error)
        finally:
            self._left = True

    def begin(self, step: Step = "brief") -> None:
        """Call this before work that takes time, so that the others hear from this rank."""
        self._begun = True
        self._steps.put(step)

    def gather(self, result: Any, deadline: Deadline | None = None) -> list[Any]:
        """Ends a step with every rank's result. Raises queue.Empty at the deadline."""
        if not self._begun:
            self.begin()
        self._begun = False
        self._reports.put({"result": result})
        left = min(deadline.left, threading.TIMEOUT_MAX) if deadline else None
        answer = self._answers.get(timeout=left)
        if "failure" in answer:
            self.check()
        results: list[Any] = answer["result"]
        return results

    def check(self) -> None:
        """Raises if a rank has failed."""
        if verdict := self._verdict:
            self._has_raised = True
            message = f"{self.subject} cannot finish: {verdict['failure']}"
            raise from_status(verdict["code"], message, **verdict.get("fields", {}))

    def _give_up(self, error: BaseException) -> None:
        self._own_failure = _failure_report(self.titles[self.index], error)
        self.begin()
        self._reports.put(self._own_failure)
        hurried = isinstance(error, Timeout) or not isinstance(error, Exception)
        self._thread.join(_GRACE_SECONDS if hurried else None)
        # Raise the verdict instead where it says more: it is the same error with this rank's name
        # in it, or it says why a connection was lost.
        same = self._verdict == self._own_failure and type(error).__module__ == ShmdError.__module__
        if same or (isinstance(error, PeerDied) and not self._has_raised):
            self.check()

    def _serve(self, earlier: threading.Thread | None) -> None:
        try:
            if earlier:
                earlier.join()
            answer = self._take_steps(routes.for_reports(self.group))
        except Exception as error:
            answer = _failure_report(self.titles[self.index], error)
        if "failure" in answer:
            self._verdict = answer
            abort, self.on_failure = self.on_failure, None
            if abort:
                abort()
        self._answers.put(answer)

    def _take_steps(self, backend: Any) -> Report:
        """Returns the last answer."""
        call, reminder = Deadline(math.inf), Deadline(segments.REMINDER_SECONDS)
        exchange = self._ask if self.index else self._answer
        # A shmd group receives in Python, so a build that holds the GIL makes the others look late.
        patient = {"last", "long"} if self.index or isinstance(backend, Group) else {"last"}
        while True:
            step, report, answer = self._steps.get(), None, {"doing": ""}
            while "doing" in answer:
                if report is None:
                    with contextlib.suppress(queue.Empty):
                        report = self._reports.get(timeout=_PULSE_SECONDS)
                mine = self._own_failure or report or {"doing": self.doing()}
                answer = exchange(_Wire(backend, step in patient), mine)
                self.heard = answer.get("doing", self.heard)
                if not self.index and reminder.expired:
                    reminder, waited = Deadline(reminder.seconds), format_duration(call.spent)
                    log.warning("%s has taken %s: %s", self.subject, waited, self.heard)
            if step == "last" or "failure" in answer:
                return answer
            self._answers.put(answer)

    def _ask(self, wire: "_Wire", mine: Report) -> Report:
        wire.send(mine, [0])
        answers = wire.receive([0])
        return self._loss(wire) or answers[0]

    def _answer(self, wire: "_Wire", mine: Report) -> Report:
        others = range(1, len(self.titles))
        reports = {0: mine, **wire.receive(others)}
        failures = [report for report in reports.values() if "failure" in report]
        working = [index for index, report in reports.items() if "doing" in report]
        if loss := self._loss(wire):
            answer = loss
        elif failures:
            answer = failures[0]
        elif working:
            answer = {"doing": f"{self.titles[working[-1]]}: {reports[working[-1]]['doing']}"}
        else:
            answer = {"result": [report["result"] for report in reports.values()]}
        wire.send(answer, others)  # a rank that is lost now is missed in the next round
        return answer

    def _loss(self, wire: "_Wire") -> Report | None:
        late = [self.titles[peer] for peer, timed_out in wire.lost.items() if timed_out]
        if late:
            whom = f"{late[0]}, or a rank that it waits for," if self.index else late[0]
            return {"failure": f"{whom} was silent for the group's timeout", "code": Timeout.code}
        if wire.lost:
            whom = ", ".join(self.titles[peer] for peer in list(wire.lost)[:8])
            return {"failure": f"{whom} has died, exited or timed out", "code": PeerDied.code}
        return None


def _failure_report(title: str, error: BaseException) -> Report:
    if not isinstance(error, ShmdError):
        text = traceback.format_exception_only(error)[0].strip()[:_MAX_TEXT]
        return {"failure": f"{title} gave up with {text}", "code": PeerDied.code}
    names = ("needed", "free", "shortage", "limit", "allowed")
    fields = {name: value for name, value in vars(error).items() if name in names}
    return {"failure": f"in {title}, {error}", "code": error.code, "fields": fields}


class _Wire:
    """One round's messages. A peer that fails is left out from then on."""

    def __init__(self, backend: Any, patient: bool) -> None:
        self._backend, self._limit = backend, (gloo.NO_TIMEOUT,) if patient else ()
        # For each peer that failed, whether it was by timing out.
        self.lost: dict[int, bool] = {}

    def send(self, message: Report, peers: Iterable[int]) -> None:
        text = json.dumps(message).encode()
        data = bytearray(len(text).to_bytes(8, "little") + text).ljust(_FRAME)
        self._each(self._backend.send, dict.fromkeys(peers, data[:_FRAME]))
        if rest := data[_FRAME:]:
            self._each(self._backend.send, dict.fromkeys(peers, rest))

    def receive(self, peers: Iterable[int]) -> dict[int, Report]:
        heads = self._each(self._backend.recv, {peer: bytearray(_FRAME) for peer in peers})
        more = {peer: 8 + int.from_bytes(h[:8], "little") - _FRAME for peer, h in heads.items()}
        rests = self._each(self._backend.recv, {p: bytearray(n) for p, n in more.items() if n > 0})
        whole = [peer for peer in heads if peer not in self.lost]
        return {peer: json.loads(heads[peer][8:] + rests.get(peer, b"")) for peer in whole}

    def _each(self, post: Any, buffers: dict[int, bytearray]) -> dict[int, bytearray]:
        """Sends or receives them all at once, and returns those that got through."""
        works = {}
        for peer, buffer in buffers.items():
            if peer not in self.lost:
                try:
                    works[peer] = post([torch.frombuffer(buffer, dtype=torch.uint8)], peer, TAG)
                except RuntimeError:
                    self.lost[peer] = False
        for peer, work in works.items():
            try:
                work.wait(*self._limit)
            except (RuntimeError, Timeout) as error:
                self.lost[peer] = gloo.has_timed_out(error)
        return {peer: buffer for peer, buffer in buffers.items() if peer not in self.lost}
