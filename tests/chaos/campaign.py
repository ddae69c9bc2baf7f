"""Chooses the faults, and checks the promises."""

import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter

from tests.chaos import census, conditions, workloads
from tests.chaos.actor import Actor, Outages
from tests.harness.rank import context
from tests.harness.waiting import wait_for

# The longest that a workload may make no progress while nothing is being done to it.
STALL_SECONDS = 60
# A ticket that a server died redeeming is on a timer this long.
_TICKET_SECONDS = 30


class Campaign:
    def __init__(self, daemon, folder, seed, privileged):
        self.faults = Counter()
        self.steps = Counter()
        self._daemon = daemon
        self._folder = str(folder)
        self._chooser = random.Random(seed)
        self._privileged = privileged
        self._cast = workloads.CAST + conditions.CAST + conditions.PRIVILEGED_CAST * privileged
        self._actors = []
        self._dying = []
        self._reads_log = True
        self._outages = context.RawValue(Outages)

    @property
    def kills(self):
        return sum(count for fault, count in self.faults.items() if fault.startswith("kill"))

    def run(self, kills, rounds):
        """Each round ends with every process killed, and a search for what is left."""
        try:
            for number in range(1, rounds + 1):
                self._move_daemon(sidecar=self._privileged and number % 4 in (2, 3))
                self._attack(until=kills * number // rounds, keeper_too=number % 2 == 0)
        finally:
            self._dismiss()
            census.kill_strays(self._expected())

    def _move_daemon(self, sidecar):
        if sidecar != self._daemon.is_sidecar:
            self._daemon.stop()
            self._daemon.is_sidecar = sidecar
            self._daemon.start()
        self.faults["round in a PID namespace"] += sidecar

    def _attack(self, until, keeper_too):
        """Not the keeper in every round: its death would wipe out the evidence of a leak."""
        self._daemon.status()  # older grpcio always keeps one ended connection open
        descriptors = self._server_descriptors()
        self._actors = [self._start(workload) for workload in self._cast]
        weights = {
            self._kill_rank: 150,
            self._kill_child: 20,
            self._stop_rank: 20,
            self._stop_daemon: 4,
            self._kill_server: 2,
            self._reload: 1,
            self._block_or_read_log: 2,
        }
        for count in range(1, 1 << 62):
            if self.kills >= until:
                break
            time.sleep(self._chooser.uniform(0, 0.015))
            self._check_actors()
            (fault,) = self._chooser.choices(list(weights), list(weights.values()))
            if fault() is not False:
                self.faults[fault.__name__.strip("_").replace("_", " ")] += 1
            if count == 20:  # so that the shortest campaign has one
                self._kill_server()
                self.faults["kill server"] += 1
            if keeper_too and count % 200 == 50:
                self._kill_keeper()
            if count % 1000 == 80:
                self._pause_daemon_for_long()
            if count % 400 == 0:
                self._check_progress()
                print(f"{self.kills} kills", file=sys.stderr)
        self._check_progress()
        self._dismiss()
        self._check_nothing_is_left(descriptors)

    def _start(self, workload):
        seed = self._chooser.getrandbits(60)
        contained = self._chooser.random() < 0.3 and self._privileged
        self.faults["start in a PID namespace"] += contained
        return Actor(workload, self._daemon.address, self._folder, seed, self._outages, contained)

    def _end(self, actor):
        self.steps[actor.workload.__name__] += actor.steps.value
        actor.kill()
        self._dying = [other for other in (*self._dying, actor) if not other.has_ended()]

    def _dismiss(self):
        while self._actors:
            self._end(self._actors.pop())
        wait_for(lambda: all(actor.has_ended() for actor in self._dying), "the killed have ended")

    def _kill_rank(self):
        actor = self._actors.pop(self._chooser.randrange(len(self._actors)))
        self._end(actor)
        self._actors.append(self._start(actor.workload))

    def _kill_child(self):
        children = [pid for actor in self._actors for pid in actor.children()]
        # One draw however many there are, or timing would change the order of later faults.
        index = int(self._chooser.random() * len(children))
        try:
            os.kill(children[index], signal.SIGKILL)
        except (IndexError, ProcessLookupError):
            return False

    def _stop_rank(self):
        self._pause(self._chooser.choice(self._actors).pid)

    def _stop_daemon(self):
        self._pause(self._chooser.choice([self._daemon.server_pid, self._daemon.process.pid]))

    def _pause_daemon_for_long(self):
        """Until a client has given up on it twice."""
        self._outages.pause += 1
        with self._daemon.paused(server=True, keeper=self._chooser.random() < 0.5):
            self._kill_rank()
            self._check_progress([a for a in self._actors if a.workload is conditions.impatient])
        self._outages.pause += 1
        self.faults["pause daemon past a timeout"] += 1

    def _block_or_read_log(self):
        self._reads_log = not self._reads_log

    def _pause(self, pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(self._chooser.uniform(0, 0.1))
            os.kill(pid, signal.SIGCONT)

    def _kill_server(self):
        self._daemon.replace_server("kill")

    def _reload(self):
        self._daemon.replace_server("reload")

    def _kill_keeper(self):
        """With no systemd to park with, names are forgotten. Memory must stay with its holders."""
        self._outages.keeper += 1
        if self._chooser.random() < 0.5:
            self._daemon.kill_everything()
        else:
            self._daemon.process.kill()
            self._daemon.process.wait(20)
        self._daemon.start()
        self._outages.keeper += 1
        self.faults["kill keeper"] += 1

    def _check_actors(self):
        if self._reads_log:
            self._daemon.read_log()
        for actor in self._actors:
            failure = actor.failure()
            assert failure is None, f"{actor.workload.__name__} failed: {failure}"

    def _check_progress(self, actors=None):
        """No wait goes unanswered: left in peace, every process takes two more steps."""
        goals = {actor: actor.steps.value + 2 for actor in actors or self._actors}
        deadline = time.monotonic() + STALL_SECONDS
        while stalled := [a for a, goal in goals.items() if a.steps.value < goal]:
            self._check_actors()
            names = [f"{actor.workload.__name__} (pid {actor.pid})" for actor in stalled]
            assert time.monotonic() < deadline, f"stalled: {names}"
            time.sleep(0.02)

    def _check_nothing_is_left(self, descriptors_at_first):
        daemon = self._daemon
        _wait_for_none(lambda: census.strays(self._expected()))
        with contextlib.suppress(AssertionError):
            wait_for(lambda: all(info.expires for info in daemon.client().list()), timeout=10)
        left = daemon.client().list()
        leaked = [info for info in left if not 0 < (info.expires or 0) <= _TICKET_SECONDS]
        assert not leaked, f"leaked: {leaked}"
        wait_for(lambda: daemon.used() == 0, "timers have run out", _TICKET_SECONDS + 10)
        daemon.wait_until_empty()
        wait_for(lambda: daemon.status().clients <= 1, "only this process is a client")
        daemon.client().close()
        # One for each user.
        presence = Counter(["/memfd:shmd-presence (deleted)"] * (1 + self._privileged))
        _wait_for_none(lambda: self._server_descriptors() - descriptors_at_first - presence)
        _wait_for_none(census.references)

    def _expected(self):
        return {os.getpid(), self._daemon.process.pid, self._daemon.server_pid}

    def _server_descriptors(self):
        return census.descriptors(self._daemon.server_pid)


def _wait_for_none(leftovers):
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not leftovers())
        return
    raise AssertionError(f"left: {leftovers()}")
