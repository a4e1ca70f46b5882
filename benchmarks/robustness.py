"""Check for resource leaks, and that corrupted files give a UserError or a correct result.

    python -m benchmarks.robustness [leaks] [models] [operators] [logs] [inputs] [--count 2000]

Mutants are deterministic: `models --first N --count 1` repeats mutant N. Exits with 1 on a fault.
"""

import argparse
import sys

from tests.support.robustness import KINDS, run_checks

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["leaks", *KINDS], help="the default is all")
    parser.add_argument("--count", type=int, default=2000, help="mutants of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first mutant's index")
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--cycles", type=int, default=1000)
    args = parser.parse_args()
    if unknown := set(args.parts) - {"leaks", *KINDS}:
        parser.error(f"unknown part {unknown.pop()!r}: use leaks, {', '.join(KINDS)}")
    mutant_indices = range(args.first, args.first + args.count)
    sys.exit(not run_checks(args.parts, mutant_indices, args.runs, args.cycles))
