"""What `shmd doctor` looks at."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    # Everything that is not "ok" has one.
    remedy: str = ""
    level: Literal["ok", "warn", "fail"] = "ok"


def warning(subject: str, text: str, remedy: str) -> Finding:
    return Finding(subject, text, remedy, "warn")


def failure(subject: str, text: str, remedy: str) -> Finding:
    return Finding(subject, text, remedy, "fail")


def judged(subject: str, text: str, remedy: str, *, good: bool) -> Finding:
    return Finding(subject, text) if good else warning(subject, text, remedy)
