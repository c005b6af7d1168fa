"""`python -m tests.pretend_gpu [--emulated] MODULE ARGUMENT...` runs a module, then lists its host syncs."""

import argparse
import runpy
import sys

from tests import emulator, pretend_gpu

parser = argparse.ArgumentParser(prog="python -m tests.pretend_gpu")
parser.add_argument("--emulated", action="store_true", help="run the CUDA kernels, not the CPU's")
parser.add_argument("module")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()
sys.argv = [given.module, *given.arguments]

with pretend_gpu.installed(emulator.build() if given.emulated else None) as gpu, gpu.counting() as counts:
    try:
        runpy.run_module(given.module, run_name="__main__")
    finally:
        print(f"{counts.operations.total():,} device operations", file=sys.stderr)
        for line, count in counts.syncs.most_common(20):
            print(f"{count:7,} host syncs: {line}", file=sys.stderr)
