"""A flag that processes wait for."""

from shmd_client import native
from shmd_client.memory import waits
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.sync.primitive import Primitive
from shmd_protos.errors import Timeout

# The first word counts changes, and is odd while the event is set.
_WAKEUP = 8


class Event(Primitive):
    """As `threading.Event`, for all processes. `Client.event` opens one, which starts clear."""

    KIND = "event"
    LAYOUT = 1
    NBYTES = 16

    def set(self) -> None:
        """Set it. That wakes all who wait, even if `clear` follows before they run."""
        self._change_from(0)

    def clear(self) -> None:
        """Make later calls of `wait` block until it is set again."""
        self._change_from(1)

    def is_set(self) -> bool:
        """Whether it is set now."""
        mapping = self.mapping
        return bool(native.core.load(mapping.address) & 1)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it is set and return True, or return False after `timeout` seconds.

        With no `timeout` it raises Timeout after the client's, as such a caller expects True.
        """
        mapping, seconds = self.mapping, self._seconds(timeout)
        word = mapping.address
        state = native.core.load(word)
        if state & 1 or waits.wait_while(word, state, word + _WAKEUP, seconds, self._check):
            return True
        if timeout is None:
            raise Timeout(self._waited(seconds, "a process to set it"))
        return False

    @classmethod
    def _has_state(cls, mapping: SegmentMapping) -> bool:
        return bool(native.core.load(mapping.address) & 1)

    def _change_from(self, parity: int) -> None:
        mapping = self.mapping
        # Store even if nothing changes, so that a waiter that finds it set sees our earlier writes.
        while True:
            state = native.core.load(mapping.address)
            if native.core.replace(mapping.address, state, state + (state & 1 == parity)):
                break
        native.core.notify(mapping.address + _WAKEUP)
