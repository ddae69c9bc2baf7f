"""Tells whether two builds made the same object, which equal bytes would ask too much of."""

import hashlib
import pickletools

from shmd_client.memory.mapping import SegmentMapping
from shmd_client.objects import objects
from shmd_client.pickling import layout

# A GPU's bytes are copied to be read.
_PIECE = 16 << 20


def digest_of(mapping: SegmentMapping) -> str:
    digest, ranges = hashlib.sha256(), [(0, mapping.segment.spec.nbytes)]
    if mapping.segment.spec.kind == objects.KIND:
        # The arrays lie in the order of the builder's addresses, so go by the pickle's order.
        _, rows, structure = layout.outline(mapping, f'"{mapping.segment.name}"')
        ranges = [(offset, nbytes) for _, _, offset, nbytes, _ in rows]
        digest.update(repr(_instructions(structure)).encode())
    for offset, nbytes in ranges:
        for at in range(0, nbytes, _PIECE):
            digest.update(mapping.bytes(offset + at, min(_PIECE, nbytes - at)).data)
    return digest.hexdigest()


def _instructions(structure: bytes) -> list[object]:
    """A pickle's, with each set of strings sorted, as their order depends on the hash seed.

    Every nn.Module has such a set. A string is written out each time, as plain text.
    """
    found: list[object] = []
    memo: list[object] = []
    for code, argument, _ in pickletools.genops(structure):
        if code.name == "MEMOIZE":
            memo.append(found[-1] if isinstance(found[-1], str) else ("memo", len(memo)))
        elif code.name in ("BINGET", "LONG_BINGET"):
            found.append(memo[argument or 0])
        elif "UNICODE" in code.name:
            found.append(argument)
        elif code.name != "FRAME":
            if code.name in ("ADDITEMS", "FROZENSET"):
                start = len(found)
                while isinstance(found[start - 1], str):
                    start -= 1
                found[start:] = sorted(found[start:], key=str)
            found.append((code.name, hex(argument) if type(argument) is int else argument))
    return found
