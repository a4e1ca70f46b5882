"""Time the matmul schedules of docs/schedules.md on one core, against its multiply-add peak."""

import tir
from loopwright.reports.roofline import measure_peak_gflops
from tests.support.board import ROOT
from tests.support.manual import run_examples


def main() -> None:
    scope, peak = run_examples(ROOT / "docs/schedules.md"), measure_peak_gflops("llvm")
    print(f"peak   {peak:6.1f} GFLOP/s")
    for name, variable in (("plain", "plain"), ("tiled", "tiled"), ("packed", "s")):
        kernel = tir.build(scope[variable], constants={scope["B"]: scope["b"]}, threads=1)
        seconds = kernel.model.time(kernel.make_feeds(scope["a"]), seconds=1).best
        gflops = 2 * scope["n"] ** 3 / seconds / 1e9
        print(f"{name:6} {gflops:6.1f} GFLOP/s, {gflops / peak:.0%} of peak")


if __name__ == "__main__":
    main()
