"""CPU and memory limits, read from simulated cgroup file systems."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from ctxrec import resources

GIB = 2**30
V1_UNLIMITED = 9223372036854771712
V2_MOUNT = [("/", "unified", "cgroup2", "rw,nsdelegate")]
# Each case: /proc/self/cgroup, the mounts, their files, and the expected CPUs and megabytes.
CASES = {
    "v2 container": (
        "0::/",
        V2_MOUNT,
        {"unified/cpu.max": "200000 100000", "unified/memory.max": GIB},
        (2, 1024),
    ),
    "v2 without limits": (
        "0::/",
        V2_MOUNT,
        {"unified/cpu.max": "max 100000", "unified/memory.max": "max"},
        (64, 262_144),
    ),
    "systemd service in a limited slice": (
        "0::/shop.slice/ctxrec.service",
        V2_MOUNT,
        {
            "unified/shop.slice/cpu.max": "125000 50000",
            "unified/shop.slice/memory.max": 2 * GIB,
            "unified/shop.slice/ctxrec.service/cpu.max": "800000 100000",
            "unified/shop.slice/ctxrec.service/memory.max": "max",
            "unified/other.slice/memory.max": GIB,
        },
        (3, 2048),
    ),
    "systemd MemoryHigh, and a fraction of a CPU": (
        "0::/ctxrec.service",
        V2_MOUNT,
        {
            "unified/ctxrec.service/cpu.max": "10000 100000",
            "unified/ctxrec.service/memory.high": GIB,
        },
        (1, 1024),
    ),
    "v1 container with a limit on a hidden ancestor": (
        "5:cpuset:/other\n4:cpu,cpuacct:/pod/abc\n3:memory:/pod/abc",
        [
            ("/pod/abc", "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
            ("/pod/abc", "memory", "cgroup", "rw,memory"),
        ],
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 400000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"rss 5\nhierarchical_memory_limit {3 * GIB}",
        },
        (4, 3072),
    ),
    "v1 and v2 together": (
        "4:memory:/system.slice/ctxrec.service\n1:cpu:/\n0::/",
        [*V2_MOUNT, ("/", "cpu", "cgroup", "rw,cpu"), ("/", "memory", "cgroup", "rw,memory")],
        {
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/system.slice/ctxrec.service/memory.limit_in_bytes": GIB // 2,
        },
        (64, 512),
    ),
    "limits above host capacity": (
        "0::/",
        V2_MOUNT,
        {"unified/cpu.max": "9000000 100000", "unified/memory.max": 999 * GIB},
        (64, 262_144),
    ),
}
REPORT_THREAD_COUNTS = """
import pathlib, sys
{imports}
from ctxrec import resources
resources.PROCESS_DIRECTORY = pathlib.Path(sys.argv[1])
from ctxrec.kernels.parallel import THREAD_COUNT
import pyarrow, scipy.linalg, threadpoolctl
blas = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
print(THREAD_COUNT, pyarrow.cpu_count(), *blas)
"""


def write_cgroups(directory, memberships, mounts, files):
    (directory / "cgroup").write_text(memberships + "\n")
    lines = ["20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"] + [
        rf"30 20 0:26 {root} {directory}/sys\040fs/{name} rw shared:4 - {fs_type} cgroup {options}"
        for root, name, fs_type, options in mounts
    ]
    (directory / "mountinfo").write_text("\n".join(lines) + "\n")
    for name, content in files.items():
        path = directory / "sys fs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")


@pytest.fixture
def large_host(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GIB))


@pytest.mark.parametrize("case", CASES)
def test_lowest_limit_applies(case, tmp_path, large_host):
    *layout, expected = CASES[case]
    write_cgroups(tmp_path, *layout)
    assert (resources.get_cpu_count(), resources.get_memory_mb()) == expected


def test_host_resources_apply_without_cgroups(large_host):
    assert (resources.get_cpu_count(), resources.get_memory_mb()) == (64, 262_144)


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="requires at least 2 CPUs")
@pytest.mark.parametrize("imports", ["", "import pyarrow, scipy.linalg; pyarrow.cpu_count()"])
def test_cpu_quota_limits_kernels_blas_and_arrow_in_any_import_order(imports, tmp_path):
    write_cgroups(tmp_path, "0::/", V2_MOUNT, {"unified/cpu.max": "100000 100000"})
    environment = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    command = [sys.executable, "-c", REPORT_THREAD_COUNTS.format(imports=imports), tmp_path]
    thread_counts = subprocess.check_output(command, env=environment, text=True).split()
    assert len(thread_counts) >= 3
    assert set(thread_counts) == {"1"}
