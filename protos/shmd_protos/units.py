"""Sizes and durations as people read and type them."""

import math
import re
import unicodedata
from fractions import Fraction

NUMBER = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_SIZE = re.compile(NUMBER + r"\s*(?:([kmgtp])(i?b?)|b|bytes)?")
_MAX_TEXT = 64
_PAGE = 4096


def normalized(value: object) -> str:
    """Without what differs only in the typing: case, outer spaces, full-width forms."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    return text if len(text) <= _MAX_TEXT else ""


def parse_bytes(value: object) -> int:
    """`GB` is a power of 1000. `GiB`, `Gi` and a bare `g` are powers of 1024, as in Docker."""
    if found := _SIZE.fullmatch(normalized(value)):
        number, prefix, suffix = found.groups()
        base = 1000 if suffix == "b" else 1024
        amount = Fraction(number) * base ** ("kmgtp".index(prefix) + 1 if prefix else 0)
        # A bare 0.5 or 64 could mean a share or gibibytes. It does not mean so many bytes.
        plausible = prefix or (amount.denominator == 1 and not 0 < amount < _PAGE)
        if amount < 2**62 and plausible:
            return int(amount)
    raise ValueError(f'{value!r} is not a size such as "64GiB", "64 GB" or "64g"')


def format_size(nbytes: float) -> str:
    if nbytes < 1024:
        return f"{nbytes:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"):  # noqa: B007
        nbytes /= 1024
        if nbytes < 1024:
            break
    return f"{nbytes:.1f} {unit}"


def format_duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "forever"
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.3g} s"
