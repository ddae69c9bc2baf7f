"""One backend per device: how its memory is made."""

from typing import Protocol


class Backend(Protocol):
    # The pool's name, and the device as the daemon would write it for torch.
    name: str
    device: str
    # The memory that percentages refer to, and how much of it the pool may use by default.
    total: int
    default_share: float
    granularity: int

    def create(self, size: int) -> tuple[int, ...]:
        """Descriptors that keep `size` new bytes alive. Closing them all frees the memory.

        The first is a memfd, whose mappings are the leases. Holders get copies of the others.
        This must be quick: what is slow to make comes later, through `Runtime.add_descriptor`.
        """
