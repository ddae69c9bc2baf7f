"""Which number a new generation may take."""

import itertools

from shmd.daemon.registry.state import Segment
from shmd_protos.errors import InvalidRequest

_MAX_GENERATION = 2**63 - 1


def above(parent: Segment, number: int) -> list[Segment]:
    newest_first = reversed(parent.generations.values())
    return list(itertools.takewhile(lambda later: later.generation > number, newest_first))


def replaced_by(parent: Segment, number: int) -> list[Segment]:
    """The generations that must go for `number` to be the newest. Raises if they may not.

    A restarted trainer repeats the steps that only some of its ranks had saved. Going back over
    a live publisher's work, or past the whole history, is a mistake that would lose data.
    """
    if number > _MAX_GENERATION:
        raise InvalidRequest(f"a version is below 2**63, not {number}")
    replaced = above(parent, number - 1)
    if replaced:
        live = {client.pid for client in parent.user.clients}
        if number < next(iter(parent.generations)) or any(s.creator_pid in live for s in replaced):
            raise InvalidRequest(
                f'"{parent.name}" is at version {replaced[0].generation}, so the next must be '
                f"above that, not {number}. To go back, drop the later ones with rewind()."
            )
    return replaced
