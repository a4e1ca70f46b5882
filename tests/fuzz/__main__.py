"""Check random graphs against ONNX Runtime: python -m tests.fuzz --count 5000"""

import argparse
import faulthandler
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import onnx

from tests.fuzz.check import check_random_graph
from tests.fuzz.random_graphs import make_random_graph


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--target", default="llvm", help="a target that this host can run")
    parser.add_argument(
        "--save", type=Path, help="the output directory for the failing models and inputs"
    )
    args = parser.parse_args()
    faulthandler.enable()
    failed_seeds, start = [], time.perf_counter()
    for seed in range(args.first, args.first + args.count):
        # Identifies the seed after a crash.
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)
        try:
            check_random_graph(seed, args.target)
        except Exception:
            failed_seeds.append(seed)
            model, feeds = make_random_graph(seed)
            operators = " ".join(node.op_type for node in model.graph.node)
            print(f"seed {seed} failed: {operators}\n{traceback.format_exc(-3)}", flush=True)
            if args.save:
                args.save.mkdir(parents=True, exist_ok=True)
                onnx.save(model, args.save / f"{seed}.onnx")
                np.savez(args.save / f"{seed}.npz", **feeds)
    seconds = time.perf_counter() - start
    print(
        f"{args.count - len(failed_seeds)} of {args.count} agree, in {seconds:.0f} s. "
        f"Failed: {failed_seeds}"
    )
    return bool(failed_seeds)


# Use a temporary cache: thousands of random kernels would evict the user's entries.
with tempfile.TemporaryDirectory() as cache_directory:
    os.environ.setdefault("LOOPWRIGHT_CACHE", cache_directory)
    sys.exit(main())
