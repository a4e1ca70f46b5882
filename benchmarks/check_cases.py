"""Run ONNX cases through an engine's public interface, each in a separate process.

    python -m benchmarks.check_cases tests/cases              # model.onnx + data.npz per case
    python -m benchmarks.check_cases node --only 'test_conv*' # the onnx package's operator tests
    python -m benchmarks.check_cases tests/cases --arm .board # cross-compiled, on the emulator

`node` selects the tests that are in scope for a compiler of numeric tensors: see
is_in_scope in tests/support/onnx_cases.py. Those tests feed shapes and axes as run-time inputs, so
a rejected test is retried with all but the first input constant, then all but the float inputs.
The summary counts the tests that passed only after such a retry.
A case's status is passed, refused (a UserError), wrong (a mismatch) or crashed (any other error).
"""

import argparse
import collections
import contextlib
import fnmatch
import multiprocessing
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import onnx

from tests.support.onnx_cases import (
    Arrays,
    Case,
    Feeds,
    describe_mismatch,
    iter_import_attempts,
    load_directory_cases,
    load_node_cases,
)

Engine = Callable[[onnx.ModelProto, Feeds], Arrays]


def run_loopwright(model: onnx.ModelProto, feeds: Feeds, arm: Path | None = None) -> Arrays:
    import relay_like

    mod, params = relay_like.from_onnx(model, shape={k: v.shape for k, v in feeds.items()})
    if arm is None:
        return relay_like.build(mod, params, target="llvm").load(threads=2).run(feeds)
    from tests.support.board import DEFAULT_CPU, Board

    board = Board(arm, DEFAULT_CPU)
    return board.run(relay_like.build(mod, params, target=board.target), feeds)


def run_onnxruntime(model: onnx.ModelProto, feeds: Feeds) -> Arrays:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def check_case(engine: Engine, case: Case, retry: bool, pipe: Connection) -> None:
    runtime = sys.modules.get("loopwright_runtime")  # loaded only when loopwright is the engine
    rejection_type = runtime.UserError if runtime else Exception
    errors: list[str] = []
    for model, feeds in iter_import_attempts(case, retry):
        try:
            reason = describe_mismatch(engine(model, feeds), case)
        except rejection_type as error:
            errors.append(str(error))
        except Exception as error:
            return pipe.send(("crashed", repr(error)[:160]))
        else:
            return pipe.send(
                ("wrong", reason) if reason else ("retried" if errors else "passed", "")
            )
    pipe.send(("refused", " ".join(errors[0].split())[:160]))


def check_cases(engine: Engine, cases: list[Case], retry: bool) -> collections.Counter[str]:
    context = multiprocessing.get_context("fork")
    counts: collections.Counter[str] = collections.Counter()
    for case in cases:
        pipe, child_end = context.Pipe(duplex=False)
        process = context.Process(target=check_case, args=(engine, case, retry, child_end))
        process.start()
        child_end.close()
        status, reason = "crashed", "the process exited without a result or timed out after 120 s"
        with contextlib.suppress(EOFError):
            if pipe.poll(120):
                status, reason = pipe.recv()
        process.kill()
        process.join()
        counts[status] += 1
        if reason:
            print(f"{status:8}{case.name}: {reason}", flush=True)
    failure_counts = ", ".join(f"{counts[v]} {v}" for v in ("refused", "wrong", "crashed"))
    counts["passed"] += counts["retried"]
    retries = f" ({counts['retried']} after making inputs constant)" if counts["retried"] else ""
    print(f"{counts['passed']} of {len(cases)} passed{retries}; {failure_counts}")
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", help="a directory of cases, or 'node'")
    parser.add_argument("--engine", choices=["loopwright", "onnxruntime"], default="loopwright")
    parser.add_argument("--arm", type=Path, help="a directory created by scripts/arm_board.sh")
    parser.add_argument("--only", default="*", help="a glob over case names")
    parser.add_argument("--share", type=float, default=1, help="the fraction that must pass")
    args = parser.parse_args()
    if args.engine == "loopwright":
        import loopwright_runtime  # noqa: F401
        import relay_like  # noqa: F401  (once, before the forks)
    is_node_suite = args.cases == "node"
    all_cases = load_node_cases() if is_node_suite else load_directory_cases(Path(args.cases))
    selected = [case for case in all_cases if fnmatch.fnmatch(case.name, args.only)]
    arm = args.arm and args.arm.resolve()
    run = partial(run_loopwright, arm=arm) if args.engine == "loopwright" else run_onnxruntime
    totals = check_cases(run, selected, retry=is_node_suite)
    meets_threshold = selected and totals["passed"] >= args.share * len(selected)
    sys.exit(0 if meets_threshold and not totals["wrong"] + totals["crashed"] else 1)
