"""Which steps stay on disk.

A step's stamp has its loss and the rule that it was saved under. So both outlive the job, and
whichever process commits a step can apply the rule.
"""

import math
import reprlib
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

from shmd_protos.errors import InvalidRequest


class Rule(NamedTuple):
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None

    def expired(self, losses: dict[int, float | None]) -> list[int]:
        """Of these steps, which are in the order of their saves. Of equal losses the first wins."""
        steps, every = list(losses), self.keep_every
        scored = {step: loss for step, loss in losses.items() if loss is not None}
        best = sorted(scored, key=scored.__getitem__)[: self.keep_best or 0]
        older = steps[: -(self.keep_last or 1)]
        return [step for step in older if step not in best and (not every or step % every)]


def parse_loss(loss: Any) -> float | None:
    try:
        value = loss.item() if hasattr(loss, "item") else loss
        return None if loss is None else math.fsum([value])  # `float` would take a string
    except (TypeError, ValueError, RuntimeError):
        raise InvalidRequest(f"a loss is one number, not {reprlib.repr(loss)}") from None


def mean_of(losses: Iterable[float | None]) -> float | None:
    """Over the ranks that gave one. NaN counts as no loss."""
    given = [loss for loss in losses if loss is not None]
    return None if not given or math.isnan(sum(given)) else statistics.mean(given)
