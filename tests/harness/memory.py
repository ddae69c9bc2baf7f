from pathlib import Path


def memory_of(pid="self"):
    """The fields of smaps_rollup, such as "Pss" and "Anonymous", in bytes."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    return {name[:-1]: int(size) << 10 for name, size, _ in map(str.split, lines)}
