"""Sizes, durations and TCP addresses as people type them. A bad one raises ValueError."""

import math
import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

_NUMBER = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_SIZE = re.compile(_NUMBER + r"\s*(?:(%)|([kmgtp])(i?b?)|b|bytes)?")
_DURATION_PART = re.compile(_NUMBER + r"\s*([a-z]*)\s*")
# A name or an address. The resolver raises no OSError for an empty or an overlong label.
_HOST = re.compile(r"(?:[\w:%-]{1,63}(?:\.|\Z))+", re.ASCII)
_SECONDS = {
    word: seconds
    for words, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for word in words.split()
}
_MAX_TEXT = 64
_PAGE = 4096


@dataclass(frozen=True)
class Size:
    """Bytes, or a share of a device's memory."""

    nbytes: int = 0
    share: float = 0.0

    def of(self, total: int) -> int:
        return self.nbytes or int(self.share * total)


def parse_size(value: object) -> Size:
    """`GB` is a power of 1000. `GiB`, `Gi` and a bare `g` are powers of 1024, as in Docker."""
    if found := _SIZE.fullmatch(normal(value)):
        number, percent, prefix, suffix = found.groups()
        base = 1000 if suffix == "b" else 1024
        amount = Fraction(number) * base ** ("kmgtp".index(prefix) + 1 if prefix else 0)
        if percent and amount <= 100:
            return Size(share=float(amount / 100))
        # A bare 0.5 or 64 could mean a share or gibibytes. It does not mean so many bytes.
        plausible = prefix or (amount.denominator == 1 and not 0 < amount < _PAGE)
        if not percent and amount < 2**62 and plausible:
            return Size(int(amount))
    raise ValueError(f'{value!r} is not a size such as "64GiB", "64 GB", "64g" or "50%"')


def parse_duration(value: object) -> float:
    text = normal(value)
    if text in ("forever", "inf", "infinity"):
        return math.inf
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = _DURATION_PART.findall(text)
    if parts and not _DURATION_PART.sub("", text) and all(unit in _SECONDS for _, unit in parts):
        return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise ValueError(f'{value!r} is not a duration such as "90s", "10m", "1h 30m" or "forever"')


def parse_host_port(value: object) -> tuple[str, int] | None:
    """A host and a port, or None for "off". An empty host means every interface."""
    if value is False or normal(value) == "off":
        return None
    host, colon, port = str(value).strip().rpartition(":")
    host = host.strip("[]*") or "0.0.0.0"
    if colon and re.fullmatch("[0-9]{1,5}", port) and int(port) < 65536 and _HOST.fullmatch(host):
        return host, int(port)
    raise ValueError(f'{value!r} is neither HOST:PORT, such as "127.0.0.1:9847", nor "off"')


def normal(value: object) -> str:
    """Without what differs only in the typing: case, outer spaces, full-width forms."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    return text if len(text) <= _MAX_TEXT else ""
