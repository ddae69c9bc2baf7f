"""Records this release's .proto files and samples. It refuses whatever would break."""

import argparse
import json
import shutil
import subprocess
import sys

import shmd
from tests.compatibility import RELEASES, sampling
from tests.harness.programs import ROOT


def record(releases, retake):
    """Returns what stands in the way, with nothing written; or nothing."""
    own, problems = releases / shmd.__version__, []
    for release in sorted(releases.glob("*/protos.binpb")):
        if not (retake and release.parent == own):
            check = _buf("breaking", "--against", release)
            if check.returncode:
                problems.append(check.stdout + check.stderr)
    if problems:
        return problems
    own.mkdir(parents=True, exist_ok=True)
    # Samples differ from run to run, and a new one would hide a change that broke the old.
    if retake or not (own / "samples.json").exists():
        (own / "samples.json").write_text(json.dumps(sampling.take(), indent=1) + "\n")
    _buf("build", "--exclude-source-info", "--output", own / "protos.binpb").check_returncode()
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
        sys.exit("\n".join([*problems, "Nothing was recorded."]))


if __name__ == "__main__":
    main()
