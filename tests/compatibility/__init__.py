"""What each release promised, and the checks that this one keeps it. See docs/compatibility.md."""

from pathlib import Path

RELEASES = Path(__file__).with_name("releases")
