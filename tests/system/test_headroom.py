import pytest

from shmd_protos.system.headroom import Headroom, measure

MEMINFO = "MemTotal:       100 kB\nMemFree: 1 kB\nMemAvailable:    60 kB\n"


def measured(proc, files):
    for name, text in {"meminfo": MEMINFO, **files}.items():
        (proc / name).parent.mkdir(parents=True, exist_ok=True)
        (proc / name).write_text(text)
    return measure(str(proc))


def test_cgroup_v2_limits_at_every_level_less_what_can_be_reclaimed(tmp_path):
    top = tmp_path / "cgroup"
    files = {
        "self/cgroup": "0::/pod/job/step\n",
        "self/mountinfo": (
            "22 1 0:21 / /proc rw - proc proc rw\n"
            f"30 22 0:26 /pod {top} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
        ),
        "cgroup/memory.max": "5000\n",
        "cgroup/memory.current": "4000\n",
        "cgroup/memory.stat": "shmem 900\nfile 1400\ninactive_file 300\nactive_file 200\n",
        "cgroup/job/memory.max": "max\n",
        "cgroup/job/step/memory.max": "2000\n",
        "cgroup/job/step/memory.current": "2100\n",
        "cgroup/job/step/memory.stat": "inactive_file 0\n",
    }
    assert measured(tmp_path, files) == [
        Headroom("the machine", 100 << 10, 60 << 10),
        Headroom(f"cgroup {top}/job/step", 2000, 0),
        Headroom(f"cgroup {top}", 5000, 1500),
    ]


@pytest.mark.parametrize(
    ("member_of", "root", "other_mount", "applies"),
    [
        ("/job", "/job", "/mnt", True),
        (r"/machine-a\x2db.scope", r"/machine-a\134x2db.scope", "/mnt", True),
        ("/a job", r"/a\040job", "/mnt", True),
        ("/a\rjob", "/a\rjob", "/mnt/a\fdisk", True),
        ("/../elsewhere", "/", "/mnt", False),
        ("/elsewhere", "/job", "/mnt", False),
    ],
)
def test_a_containers_cgroup_v1_limit_is_found_whatever_the_names(
    tmp_path, member_of, root, other_mount, applies
):
    files = {
        "self/cgroup": f"5:cpu,cpuacct:/\n4:memory:{member_of}\n0::/\n",
        "self/mountinfo": (
            f"22 1 0:21 / {other_mount} rw - tmpfs  rw\n"
            f"30 22 0:26 {root} {tmp_path}/c\\040group rw - cgroup cgroup rw,memory\n"
        ),
        "c group/memory.limit_in_bytes": "5000\n",
        "c group/memory.usage_in_bytes": "4000\n",
        "c group/memory.stat": "inactive_file 1\ntotal_inactive_file 300\ntotal_active_file 200\n",
    }
    limit = Headroom(f"cgroup {tmp_path}/c group", 5000, 1500)
    assert measured(tmp_path, files)[1:] == ([limit] if applies else [])
