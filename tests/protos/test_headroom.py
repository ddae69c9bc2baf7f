from shmd_protos.headroom import Headroom, measure


def test_cgroup_v2_limits_at_every_level_less_what_can_be_reclaimed(tmp_path):
    top = tmp_path / "cgroup"
    files = {
        "meminfo": "MemTotal:       100 kB\nMemFree: 1 kB\nMemAvailable:    60 kB\n",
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
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert measure(str(tmp_path)) == [
        Headroom("the machine", 100 << 10, 60 << 10),
        Headroom(f"cgroup {top}/job/step", 2000, 0),
        Headroom(f"cgroup {top}", 5000, 1500),
    ]
