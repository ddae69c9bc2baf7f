"""Records this release's interface, .proto files and samples. It refuses whatever would break."""

import argparse
import json
import shutil
import subprocess
import sys

import shmd
from tests.compatibility import RELEASES, sampling, surface
from tests.harness.programs import ROOT


def record(releases, retake):
    """Returns what stands in the way, with nothing written; or nothing."""
    own, lines = releases / shmd.__version__, surface.current()
    problems = []
    for release in sorted(releases.glob("*/surface.txt")):
        if not (retake and release.parent == own):
            problems += surface.breaks(release.read_text().splitlines(), lines)
            check = _buf("breaking", "--against", release.with_name("protos.binpb"))
            if check.returncode:
                problems.append(check.stdout + check.stderr)
    if problems:
        return problems
    own.mkdir(parents=True, exist_ok=True)
    # Samples differ from run to run, and a new one would hide a change that broke the old.
    if retake or not (own / "samples.json").exists():
        (own / "samples.json").write_text(json.dumps(sampling.take(), indent=1) + "\n")
    _buf("build", "--exclude-source-info", "--output", own / "protos.binpb").check_returncode()
    (own / "surface.txt").write_text("\n".join(lines) + "\n")
    return []


def _buf(verb, *options):
    command = [shutil.which("buf") or f"{sys.prefix}/bin/buf", verb, ROOT / "protos", *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.compatibility", description=__doc__)
    parser.add_argument(
        "--retake",
        action="store_true",
        help=f"discard what is recorded for {shmd.__version__}, which must not have been released",
    )
    if problems := record(RELEASES, parser.parse_args().retake):
        sys.exit("\n".join([*problems, "Nothing was recorded. See docs/compatibility.md."]))


if __name__ == "__main__":
    main()
