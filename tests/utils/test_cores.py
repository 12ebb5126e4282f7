import os

import pytest

from hf_fastgen.utils import cores
from hf_fastgen.utils.cores import usable_cores

pytestmark = pytest.mark.any_version


@pytest.mark.parametrize(
    ("allowed", "files", "expected"),
    [
        (64, {}, 64),
        (2, {}, 2),
        (64, {"cpu.max": "250000 100000\n"}, 2.5),
        (8, {"cpu.max": "max 100000\n"}, 8),
        (64, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        (64, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_container_has_a_part_of_its_hosts_cores(monkeypatch, tmp_path, allowed, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    assert usable_cores() == expected
