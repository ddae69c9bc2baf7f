"""A signed 64-bit integer that processes add to."""

import operator
import reprlib

from shmd_client import native
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.sync.primitive import Primitive
from shmd_protos.errors import InvalidRequest


class Counter(Primitive):
    """A signed 64-bit integer that starts at 0, for all processes. `Client.counter` opens one."""

    KIND = "counter"
    LAYOUT = 1
    NBYTES = 8

    def add(self, n: int = 1) -> int:
        """Add `n` atomically, and return the new value. `n` may be negative.

        Raises InvalidRequest, and changes nothing, if `n` is no integer or the sum would overflow.
        """
        mapping = self.mapping
        try:
            return native.core.add(mapping.address, operator.index(n))
        except TypeError:
            raise InvalidRequest(f"a counter adds ints, not {reprlib.repr(n)}") from None
        except OverflowError:
            raise InvalidRequest(
                f"{self} is at {self.value:,}, and adding {reprlib.repr(n)} would not fit 64 bits"
            ) from None

    @property
    def value(self) -> int:
        """What it is now."""
        return self.add(0)

    @classmethod
    def _has_state(cls, mapping: SegmentMapping) -> bool:
        return bool(native.core.load(mapping.address))
