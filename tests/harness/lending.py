"""Daemons that one test after another uses, for as long as nothing shows that they are not new."""

import collections
import contextlib
import gc
import os
import time

from shmd_client.link import link as links
from shmd_protos.address import Address
from tests.harness.daemon import Daemon, sum_samples
from tests.harness.waiting import wait_for

# A server counts and logs freed memory up to 0.15 s late, once it knows whether the holder crashed.
_LATE_REPORTS = 0.2
# None of these lets a test signal the daemon, or change its settings or its files.
_HARMLESS = {
    *("address", "env", "client", "run", "status", "used", "scrape"),
    *("open_segments", "backed_bytes", "wait_until_empty", "wait_for_waiters"),
}


class Loan:
    """Stands for a Daemon. Its log and its counters start where the test did."""

    def __init__(self, daemon):
        log = daemon.log()
        greeting = log[: log.index("\n", log.index(" serving ")) + 1]
        before = {"_server": daemon.server_pid, "_scrape": daemon.scrape(), "_logged": len(log)}
        vars(self).update(before, lent=daemon, _touched=False, _greeting=greeting)
        vars(self)["_mode"] = os.stat(daemon.address).st_mode

    def __getattr__(self, name):
        vars(self)["_touched"] |= name not in _HARMLESS
        return getattr(self.lent, name)

    def __setattr__(self, name, value):
        vars(self)["_touched"] = True
        setattr(self.lent, name, value)

    def left_it_alone(self):
        with contextlib.suppress(OSError):
            return not self._touched and os.stat(self.address).st_mode == self._mode
        return False

    def log(self):
        return self._greeting + self.lent.log()[self._logged :]

    def metric(self, name, **labels):
        value = self.lent.metric(name, **labels)
        counts = name.endswith(("_total", "_count", "_sum", "_bucket"))
        if counts and self.lent.server_pid == self._server:
            value -= sum_samples(self._scrape, name, labels) or 0
        return value


class Lender:
    def __init__(self):
        # Each with the time from which it may be lent. Two take turns, so that no test waits.
        self._idle = collections.deque()
        self._loans = []

    def lend(self):
        if len(self._idle) > 1 or (self._idle and self._idle[0][0] < time.monotonic()):
            ready, daemon = self._idle.popleft()
            time.sleep(max(ready - time.monotonic(), 0))
        else:
            daemon = Daemon()
        self._loans.append(Loan(daemon))
        return self._loans[-1]

    def take_back(self):
        """Call it once all of a test's fixtures have ended, since they may hold segments."""
        while self._loans:
            loan = self._loans.pop()
            if loan.left_it_alone() and _becomes_new(loan.lent):
                self._idle.append((time.monotonic() + _LATE_REPORTS, loan.lent))
            else:
                loan.lent.remove()

    def close(self):
        self.take_back()
        while self._idle:
            self._idle.pop()[1].remove()


def _becomes_new(daemon):
    def look():
        return daemon.status(patience=2)

    def is_empty():
        status = look()
        return not (status.clients or any(pool.used or pool.cached for pool in status.pools))

    if daemon.log().count(" serving ") > 1 or "Traceback" in daemon.log():
        return False
    try:
        if look().segments:
            gc.collect()
        # First, since whatever holds a segment here may still use this process's presence.
        wait_for(lambda: not (look().segments or look().waiters), timeout=0.1)
        _hang_up(daemon.address)
        return wait_for(is_empty, timeout=0.1)
    except Exception:  # it is not empty, or it does not answer
        return False


def _hang_up(address):
    """This process stops being a client, and its next Client gets a new link."""
    link = links._links.pop(Address(address), None)
    if link and (presence := link._presence):
        link.say_goodbye()
        link._reset()
        presence.drop()
