import json

import pytest

from tests.cluster.recipes import shell_recipe
from tests.cluster.slurm import USER, one_node
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration

PRELUDE = """
import os, pathlib, time, shmd
client = shmd.Client(timeout=60)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def look(who):
    try:
        print(">", who, client.acquire_array("x", 1)[0])
    except shmd.ShmdError as error:
        print(">", who, type(error).__name__, error)
"""


@pytest.fixture(scope="module")
def slurm():
    with one_node() as node:
        yield node


@pytest.fixture
def service(slurm):
    """A daemon at /run/shmd, outside every job. Gives the names that it has."""
    pid = slurm.run("sh", "-c", "shmd serve --metrics off >service.log 2>&1 & echo $!")
    slurm.run("sh", "-c", f"until shmd status; do kill -0 {pid} || exit 1; done")
    yield lambda: sorted(entry["name"] for entry in json.loads(slurm.run("shmd", "ls", "--json")))
    slurm.set_epilog("")
    slurm.run("sh", "-c", f"kill {pid}; while kill -0 {pid}; do sleep 0.05; done; rm -r /run/shmd")


def test_steps_never_split_when_their_daemon_dies_with_the_first(slurm):
    script = """#!/bin/bash -e
    srun --overlap python first.py & first=$!
    srun --overlap python holder.py & holder=$!
    wait $first
    srun --overlap python late.py refused
    touch go_on
    wait $holder
    srun python late.py clean
    """
    first = "x = client.acquire_array('x', 1); x += 7; open('made', 'w'); wait_for('held')"
    holder = (
        "wait_for('made'); x = client.acquire_array('x', 1); print('>', os.getpid()); "
        "open('held', 'w'); wait_for('go_on'); look('holder'); print('> intact', x[0])"
    )
    late = "import sys; look(sys.argv[1])"
    job = slurm.submit(script, first=PRELUDE + first, holder=PRELUDE + holder, late=PRELUDE + late)
    pid, refused, again, intact, clean = job.finish()
    assert refused.startswith("refused DaemonUnavailable an earlier daemon")
    assert f"held by pid {pid} (" in refused
    assert "in the batch script" in refused
    assert again.startswith("holder DaemonUnavailable an earlier daemon")
    assert (intact, clean) == ("intact 7.0", "clean 0.0")


def test_the_batch_scripts_daemon_spans_steps_and_leaves_nothing(slurm):
    prepare = PRELUDE + "client.acquire_array('x', 1, keep=600).fill(7); print('>', client.address)"
    job = slurm.submit(shell_recipe("srun"), prepare=prepare, train=PRELUDE + "look('train')")
    address, seen = job.finish()
    assert seen == "train 7.0"
    assert address.startswith(str(job.folder))
    assert {path.name for path in job.folder.iterdir()} == {"job", "out", "prepare.py", "train.py"}


def test_with_the_service_jobs_are_apart_and_the_epilog_removes_only_its_own(slurm, service):
    keep = (
        PRELUDE
        + """
look("fresh")
client.acquire_array("x", 1, keep=600).fill(7)
os.environ["TORCHELASTIC_RUN_ID"] = "run"
shmd.Client().acquire_array("y", 1, keep=600)
print("> jobs", client.acquire_array("/jobs", 1, keep=600).__iadd__(1)[0])
# Of a job whose id only starts like this one's.
client.acquire_array(f"/{client.namespace}0/x", 1, keep=600)
"""
    )
    script = "#!/bin/bash -e\nsrun python keep.py\nsrun python later.py"
    programs = {"keep": keep, "later": PRELUDE + "look('later')"}
    one = slurm.submit(script, **programs)
    assert one.finish() == ["fresh 0.0", "jobs 1.0", "later 7.0"]
    left = ["/jobs", f"/slurm-{one.id}/x", f"/slurm-{one.id}.torchrun-run/y", f"/slurm-{one.id}0/x"]
    assert service() == sorted(left)

    slurm.set_epilog(shell_recipe("shmd rm"))
    two = slurm.submit(script, **programs)
    assert two.finish() == ["fresh 0.0", "jobs 2.0", "later 7.0"]
    assert service() == sorted([*left, f"/slurm-{two.id}0/x"])

    # An epilog that fails drains the node, and this one finds nothing to remove.
    slurm.submit("#!/bin/sh\ntrue").finish()
    assert slurm.run("sinfo", "-h", "-o", "%T") == "idle"


def test_a_requeued_job_finds_what_the_epilog_has_not_removed(slurm, service):
    count = (
        PRELUDE
        + """
names = "runs", f"/runs-{os.environ['SLURM_JOB_ID']}"
print(">", *(client.acquire_array(name, 1, keep=600).__iadd__(1)[0] for name in names))
if "SLURM_RESTART_COUNT" not in os.environ:
    time.sleep(100)
"""
    )
    plain, cleaned = (slurm.submit("#!/bin/sh\nsrun python count.py", count=count) for _ in "12")
    slurm.set_epilog(f'[ "$SLURM_JOB_ID" = {cleaned.id} ] || exit 0\n' + shell_recipe("shmd rm"))
    wait_for(lambda: plain.said() and cleaned.said(), "both have run", 60)
    slurm.run("scontrol", "requeue", f"{plain.id},{cleaned.id}", uid=USER)
    assert plain.finish() == ["1.0 1.0", "2.0 2.0"]
    assert cleaned.finish() == ["1.0 1.0", "1.0 2.0"]
