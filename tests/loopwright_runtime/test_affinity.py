"""Threads and child processes get the process's mask after OpenMP has bound the main thread."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from loopwright_runtime.cpu import apply_cpu_quota
from tests.support.board import ROOT
from tests.support.loopwright_runtime import kernels

CORES = sorted(os.sched_getaffinity(0))[:2]

REPORT_MASKS = """
import ctypes, json, os, sys
os.sched_setaffinity(0, json.loads(sys.argv[3]))
import loopwright_runtime
from loopwright_runtime.child_process import ChildProcess
from loopwright_runtime.cpu import count_usable_cores

def list_new_masks(action):
    before = set(os.listdir("/proc/self/task"))
    result = action()
    threads = set(os.listdir("/proc/self/task")) - before
    return result, [sorted(os.sched_getaffinity(int(thread))) for thread in threads]

ctypes.CDLL(sys.argv[2])
model, workers = list_new_masks(lambda: loopwright_runtime.load(sys.argv[1], threads=2))
child = ChildProcess("this_module_is_not_needed", python=(sys.executable, "-c", "input()"))
report = {
    "workers": workers,
    "child": sorted(os.sched_getaffinity(child._process.pid)),
    "default_threads": loopwright_runtime.load(sys.argv[1]).threads == count_usable_cores(),
    "count_usable_cores": count_usable_cores(),
}
child.close()
if not os.fork():
    _, report["workers_after_fork"] = list_new_masks(lambda: model.run({"count": [2]}))
    print(json.dumps(report | {"caller": sorted(os.sched_getaffinity(0))}), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.fixture(scope="module")
def report_masks(tmp_path_factory):
    library = tmp_path_factory.mktemp("affinity") / "m.so"
    kernels.make_barrier_library().export_library(library)
    # The runtime that importing torch loads.
    site = Path(importlib.util.find_spec("torch").origin).parent.parent
    openmp = next(site.glob("torch*/**/libgomp*.so*"))

    def run(mask, variables):
        command = [sys.executable, "-c", REPORT_MASKS, library, openmp, json.dumps(mask)]
        environment = os.environ | variables
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment, timeout=60))

    return run


@pytest.mark.parametrize("mask", [CORES, CORES[:1], CORES[-1:]], ids=["both", "first", "last"])
@pytest.mark.parametrize(
    "variables",
    [
        {"OMP_PROC_BIND": "CLOSE"},
        {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"},
        {"OMP_PLACES": ",".join(f"{{{core}}}" for core in CORES)},
    ],
    ids=["close", "spread", "places"],
)
def test_workers_and_children_inherit_process_mask(report_masks, mask, variables):
    assert report_masks(mask, variables) == {
        "workers": [mask],
        "workers_after_fork": [mask],
        "child": mask,
        "default_threads": True,
        "count_usable_cores": apply_cpu_quota(
            len(mask), Path("/proc/self"), Path("/sys/fs/cgroup")
        ),
        "caller": mask[:1],
    }


def test_openmp_core_list_exceeding_mask_is_ignored(report_masks):
    report = report_masks(CORES[:1], {"GOMP_CPU_AFFINITY": " ".join(map(str, CORES))})
    assert report["workers"] == [report["child"]] == [CORES[:1]]
