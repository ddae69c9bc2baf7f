"""What other programs rely on without our client: sockets, status codes, messages and metrics."""

import re
import shutil
import subprocess

from shmd_protos import address, errors, framing
from tests.harness.programs import ROOT
from tests.harness.release import file_of


def test_the_sockets_and_status_codes_are_those_of_every_release():
    sockets = address.SYSTEM_FOLDER, address.GRPC_SOCKET, address.DESCRIPTOR_SOCKET
    assert sockets == ("/run/shmd", "shmd.sock", "descriptors.sock")
    assert framing.TOKEN_HEADER == "shmd-token"
    names = "InvalidRequest Timeout NotFound Mismatch PermissionDenied OutOfMemory"
    names += " DeviceUnavailable PeerDied ShmdError DaemonUnavailable UnknownToken"
    assert [getattr(errors, name).code for name in names.split()] == [*range(3, 11), 13, 14, 16]


def test_no_metric_or_label_of_the_last_release_has_gone():
    """tests/deploy keeps the golden scrape equal to a real one."""

    def series(scrape):
        return set(re.findall(r"^# .*|^\S+", re.sub(r"version=[^,}]*", "", scrape), re.MULTILINE))

    path = "tests/deploy/golden-scrape.txt"
    assert series(file_of("0.3.0", path)) - series((ROOT / path).read_text()) == set()


def test_the_check_of_the_protos_catches_a_renumbered_field(tmp_path):
    shutil.copytree(ROOT / "protos/shmd_protos/v1", tmp_path / "shmd_protos/v1")
    file = tmp_path / "shmd_protos/v1/records.proto"
    file.write_text(file.read_text().replace("uint32 uid = 2;", "uint32 uid = 99;"))
    command = [ROOT / "scripts/check-protos", tmp_path]
    check = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert check.returncode
    assert '"uid"' in check.stdout
