"""Before a copy crosses the network: would each receiver's own build have made the same?"""

from collections.abc import Sequence

from shmd_client.inputs import files
from shmd_client.inputs.choosing import Choice, record_of
from shmd_client.inputs.record import Record
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.spread.reports import Reports
from shmd_protos.errors import Mismatch


def agree(
    reports: Reports, chain: Sequence[int], source: SegmentMapping | None, choice: Choice
) -> None:
    """Every rank of the group calls this, and all raise Mismatch if one would not have.

    The first of `chain` has the `source`. The rest take its files for their own, as they are on
    their nodes. A node need not have them.
    """
    assert choice.inputs
    mine, offered = choice.inputs.record, source and record_of(source)
    theirs = Record(**reports.gather(offered and vars(offered))[chain[0]])
    reason, unlike = "", []
    if reports.index in chain[1:]:
        reason = mine.other_values(theirs) or choice.inputs.other_indirect(theirs)
        mine.indirect, mine.indirect_values = theirs.indirect, theirs.indirect_values
        mine.files = {key: files.stamp(key) or old for key, old in theirs.files.items()}
        mine.files |= {key: old for key, old in theirs.files.items() if old == files.TORN}
        unlike = [k for k, old in theirs.files.items() if files.may_differ(old, mine.files[k])]
    reasons, doubted = zip(*reports.gather([reason, unlike]), strict=True)
    if any(doubted) and not any(reasons):
        # Each node has its own copy of these, as on a local disk, so reading them is no burden.
        reports.begin("long")
        wanted = {key for keys in doubted for key in keys} if source else unlike
        digests = reports.gather({key: files.digest(key) for key in wanted})
        original = digests[chain[0]]
        differing = ([k for k in own if original[k] not in ("", own[k])] for own in digests)
        reasons = tuple(keys and f"{files.describe(keys[0])} is different" for keys in differing)
    for title, reason in zip(reports.titles, reasons, strict=True):
        if reason:
            raise Mismatch(
                f'{title} would not build "{choice.request.name}" as {reports.titles[chain[0]]} '
                f"has it: {reason}. If the difference does not matter, pass check=False."
            )
    if reports.index in chain[1:]:
        choice.describe()
