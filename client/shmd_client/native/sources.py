"""Tells whether a checkout's compiled module was made from its C files. A wheel has none."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent
LIBRARY = FOLDER / "_core.abi3.so"


def files() -> list[Path]:
    return sorted(FOLDER.glob("*.[ch]"))


def digest() -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files())).hexdigest()


def is_built(stamp: str) -> bool:
    """Reads the stamp from the file, since a library that is loaded cannot be unloaded."""
    return LIBRARY.exists() and stamp.encode() in LIBRARY.read_bytes()
