import pytest

from model_worker.engine.machine import default_threads, linux_threads, memory_bytes

SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
V1 = "sys/fs/cgroup/cpu/cpu.cfs_{}_us"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "300000 100000"}, 3),
        ({V1.format("quota"): "400000", V1.format("period"): "100000"}, 4),
        ({V1.format("quota"): "-1", V1.format("period"): "100000"}, 8),
    ],
)
def test_physical_cores_within_the_quota(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert linux_threads(range(8), tmp_path) == expected


def test_this_machine_has_at_least_one():
    assert default_threads() >= 1


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_container_has_less_memory_than_its_machine(tmp_path, name):
    limit = tmp_path / "sys/fs/cgroup" / name
    limit.parent.mkdir(parents=True)
    limit.write_text("max\n")
    assert memory_bytes(tmp_path) > 2**28
    limit.write_text("1000000\n")
    assert memory_bytes(tmp_path) == 1_000_000
