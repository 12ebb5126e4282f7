"""How many cores this process may use, which in a container is often a small part of the host's."""

import functools
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups, the files that hold a quota of time and its period.
_QUOTA_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def usable_cores() -> float:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return min(os.cpu_count() or 1, allowed, _quota(_CGROUP))


@functools.cache
def _quota(cgroup: Path) -> float:
    """The cores' worth of time that `docker run --cpus` or a Kubernetes limit allows."""
    for names in _QUOTA_FILES:
        paths = [cgroup / name for name in names]
        if all(map(os.path.isfile, paths)):
            quota, period = " ".join(path.read_text(encoding="ascii") for path in paths).split()
            return int(quota) / int(period) if quota.isdigit() else math.inf  # "max" or -1 for none
    return math.inf
