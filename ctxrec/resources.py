"""The CPUs and memory that this process may use, under cgroup v1 and v2 limits."""

import math
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from threadpoolctl import ThreadpoolController

PROCESS_DIRECTORY = Path("/proc/self")
_blas_lock = threading.Lock()


def get_cpu_count() -> int:
    """The smaller of the CPU affinity and the CPU quota, which is rounded up."""
    counts = [os.process_cpu_count() or 1]
    for directory in _list_cgroup_directories("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other cgroup version, or "max"
                fields = [
                    field for name in names for field in (directory / name).read_text().split()
                ]
                quota, period = map(int, fields)
                if quota > 0:
                    counts.append(math.ceil(quota / period))
    return min(counts)


def get_memory_mb() -> int:
    """The smaller of the machine's memory and the memory limit."""
    limits: list[int] = [psutil.virtual_memory().total]
    for directory in _list_cgroup_directories("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((directory / name).read_text()))
        # Version 1 also reports the limit of ancestors that a container cannot see.
        with suppress(OSError):
            statistics = (directory / "memory.stat").read_text()
            limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)", statistics, re.M))
    return min(limits) // 2**20


def limit_thread_pools() -> None:
    """Applies a CPU quota to BLAS and Arrow, which otherwise start a thread per host core."""
    cpu_count = get_cpu_count()
    if cpu_count == os.process_cpu_count() or "OMP_NUM_THREADS" in os.environ:
        return
    # Read by the libraries that load later, in this process and in its children.
    os.environ["OMP_NUM_THREADS"] = str(cpu_count)
    for library in ThreadpoolController().lib_controllers:
        library.set_num_threads(min(library.num_threads, cpu_count))
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.set_cpu_count(min(pyarrow.cpu_count(), cpu_count))


@contextmanager
def use_one_blas_thread() -> Iterator[None]:
    """For small matrices: on busy cores, BLAS's spinning threads make them up to 100 times slower.

    The setting is process-wide, so only the first of concurrent callers sets and restores it.
    """
    from scipy.linalg import lapack  # noqa: F401 (only a loaded library is limited)

    with ExitStack() as stack:
        if _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            stack.enter_context(ThreadpoolController().limit(limits=1, user_api="blas"))
        yield


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """This process's cgroups and their ancestors, since a limit on a parent slice applies too."""
    try:
        memberships = os.fsdecode((PROCESS_DIRECTORY / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((PROCESS_DIRECTORY / "mountinfo").read_bytes()).splitlines()
    except OSError:  # not Linux
        return
    cgroups = {}
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers or controller in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = Path(path)
    for fields in (line.split(" ") for line in mounts):
        filesystem, options = fields[-3], fields[-1].split(",")
        if filesystem in cgroups and (filesystem == "cgroup2" or controller in options):
            root, mount_point = map(_parse_mount_path, fields[3:5])
            cgroup = cgroups[filesystem]
            relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else Path()
            yield from (mount_point / path for path in (relative, *relative.parents))


def _parse_mount_path(field: str) -> Path:
    """`mountinfo` writes spaces and backslashes as octal escapes."""
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))
