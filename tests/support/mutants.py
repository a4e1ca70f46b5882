"""Run loopwright on one mutated model, log or input file, and classify the outcome.

Each checker is a callable that returns the outcome. Any exception but UserError is a fault.
"""

import contextlib
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator
from PIL import Image

import relay_like
import schedules
from loopwright import cli
from loopwright.io.inputs import make_random_feeds
from loopwright.options.models import ImportedModel
from relay_like import Module, const, ops, var
from relay_like.inspection.compare import Difference
from relay_like.ir.expr import list_nodes
from schedules.tuning_log.records import Cpu, Record
from schedules.workloads.keys import compute_workload_key, get_densities
from tests.support.mutation import mutate_bytes, mutate_log, mutate_model

CASES = Path(__file__).parents[1] / "cases"
MAX_ELEMENTS = 1 << 20  # A larger mutant may be valid, but exceed the CPU time limit.
COMPILED_FRACTION = 0.1
SetOutcome = Callable[[str], None]  # Sets the outcome to report if the process then crashes.


def are_outputs_close(first, second) -> bool:
    return len(first) == len(second) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and not Difference.from_arrays(a, b, 1e-2 if a.itemsize < 4 else 1e-3).differs
        for a, b in zip(map(np.asarray, first), map(np.asarray, second), strict=True)
    )


def _contains_undefined_cast(results) -> bool:
    """Detect a cast of inf or NaN to an integer: x86 gives the minimum, and we saturate.

    ONNX leaves the result of such a cast undefined.
    """
    arrays = [x for x in map(np.asarray, results) if x.dtype in (np.int32, np.int64)]
    return any((x == np.iinfo(x.dtype).min).any() for x in arrays)


def run_command(*arguments) -> bool:
    """Run the CLI and return whether it succeeded. Assert that a failure is a user error."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            cli.main(list(map(str, arguments)))
        except SystemExit as exit_info:
            code = exit_info.code
    assert code == 0 or (code == cli.USER_ERROR_EXIT_CODE and "error: " in stderr.getvalue()), (
        stderr.getvalue()
    )
    return code == 0


def make_small_network() -> Module:
    rng, x = np.random.default_rng(0), var("x", (1, 8, 8, 8))
    filters, dense = (const(rng.standard_normal(s, "f")) for s in [(16, 8, 3, 3), (16, 24)])
    features = ops.mean(ops.relu(ops.conv(x, filters, pads=[(1, 1)] * 2)), (2, 3))
    return Module.of([x], ops.matmul(features, dense))


class ModelChecker:
    """Checks that the passes preserve a mutant's outputs, and that two references do not differ.

    A mismatch is a fault only if ONNX Runtime and `onnx.reference` agree with each other.
    """

    def __init__(self, directory: Path) -> None:
        self.path, self.cases = directory / "mutant.onnx", self.load_seed_models()
        onnxruntime.set_default_logger_severity(4)

    def load_seed_models(self) -> list[bytes]:
        return [path.read_bytes() for path in sorted(CASES.glob("*/model.onnx"))]

    def __call__(self, rng: Random, set_crash_outcome: SetOutcome) -> str:
        self.path.write_bytes(mutate_model(rng.choice(self.cases), rng))
        model = ImportedModel(*relay_like.from_onnx(self.path))
        explanation = relay_like.explain(*model, threads=1)
        if any(node.size > MAX_ELEMENTS for node in list_nodes(model.mod.main.outputs)) or any(
            spec.nbytes > 8 * MAX_ELEMENTS for spec in model.inputs
        ):
            return "planned, but too large to run"
        feeds = make_random_feeds(model.inputs)
        results = relay_like.evaluate(*model, feeds)
        if rng.random() < COMPILED_FRACTION:
            mode = "compiled"
            with relay_like.build(*model, threads=1).load(1) as loaded:
                optimized = loaded.run(feeds)
        else:
            mode = "interpreted"
            optimized = relay_like.evaluate(explanation.build_plan.program.mod, None, feeds)
        assert are_outputs_close(optimized, results), (
            f"the {mode} result differs from the reference"
        )
        set_crash_outcome(unconfirmed := f"{mode}, not confirmed by a reference")
        references = self._compute_references(feeds)
        if any(are_outputs_close(results, reference) for reference in references):
            return f"{mode}, correct"
        if any(map(_contains_undefined_cast, references)):
            return unconfirmed
        assert len(references) < 2 or not are_outputs_close(*references), (
            "both references agree on a different result"
        )
        return unconfirmed

    def _compute_references(self, feeds) -> list:
        options, outputs = onnxruntime.SessionOptions(), []
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for create_session in (
            lambda: onnxruntime.InferenceSession(self.path, options, enable_fallback=0),
            lambda: ReferenceEvaluator(onnx.load(self.path)),
        ):
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                outputs.append(create_session().run(None, feeds))
        return outputs


class OperatorChecker(ModelChecker):
    """A ModelChecker whose seed models are ONNX's operator tests."""

    def load_seed_models(self) -> list[bytes]:
        from onnx.backend.test.case.node import collect_testcases

        with warnings.catch_warnings(action="ignore"):
            cases = collect_testcases(None)
        return [case.model.SerializeToString() for case in cases if "expanded" not in case.name]


class LogChecker:
    """Compiles and checks each distinct set of configurations that a mutated log selects."""

    def __init__(self, directory: Path) -> None:
        self.path, self.mod = directory / "mutant.jsonl", make_small_network()
        self.feeds = make_random_feeds(ImportedModel(self.mod, {}).inputs)
        self.expected, self.checked = relay_like.evaluate(self.mod, {}, self.feeds), set()
        explanation, self.log = relay_like.explain(self.mod, threads=1), b""
        for workload in explanation.build_plan.choices:
            record_key = (
                compute_workload_key(workload),
                Cpu.from_target(explanation.options.target),
                1,
            )
            configurations = [
                configuration
                for _, configuration in schedules.rank_configurations(
                    workload, explanation.options.target, 1
                )
            ]
            for stage, configuration in (
                ("trial", configurations[0]),
                ("final", configurations[len(configurations) // 2]),
            ):
                measurement = "ok", (1e-4, 1e-4), (2e-4, 2e-4), stage, stage == "final"
                metadata = configuration is configurations[0], get_densities(workload)
                self.log += Record(
                    *record_key, configuration.name, configuration.knobs, *measurement, *metadata
                ).encode_line()

    def __call__(self, rng: Random, set_crash_outcome: SetOutcome) -> str:
        self.path.write_bytes(mutate_log(self.log, rng))
        run_command("log", self.path, *rng.choice(([], ["--json"])))
        with contextlib.redirect_stderr(io.StringIO()):
            options = {"tuning_log": self.path, "threads": 1}
            choices = tuple(relay_like.explain(self.mod, **options).build_plan.choices.items())
            if choices not in self.checked:
                with relay_like.build(self.mod, **options).load(1) as model:
                    assert are_outputs_close(model.run(self.feeds), self.expected), (
                        "the outputs differ from the reference"
                    )
                self.checked.add(choices)
        return "applied, correct"


class InputChecker:
    """Checks that an identity model returns what numpy or Pillow reads from a mutated file."""

    def __init__(self, directory: Path) -> None:
        self.directory, x = directory, var("x", (1, 8, 8, 3), "uint8")
        relay_like.build(Module.of([x], x), threads=1).export_library(directory / "identity.so")
        pixels = np.random.default_rng(0).integers(256, size=x.shape, dtype=np.uint8)
        np.save(directory / "seed.npy", pixels)
        np.savez(directory / "seed.npz", x=pixels)
        np.savez_compressed(directory / "seed-small.npz", x=pixels)
        exif = Image.Exif()
        exif[0x112] = 1
        for suffix in ("png", "jpg", "bmp", "gif", "webp", "tif", "ppm"):
            Image.fromarray(pixels[0]).save(directory / f"seed.{suffix}", exif=exif)
        self.seeds = sorted(directory.glob("seed*"))

    def __call__(self, rng: Random, set_crash_outcome: SetOutcome) -> str:
        seed = rng.choice(self.seeds)
        path, output_path = self.directory / f"mutant{seed.suffix}", self.directory / "out.npy"
        path.write_bytes(mutate_bytes(seed.read_bytes(), rng))
        output_path.unlink(missing_ok=True)
        if not run_command(
            "run", self.directory / "identity.so", "--inputs", path, "--outputs", output_path
        ):
            assert not output_path.exists(), f"the failed command wrote {output_path}"
            return "rejected"
        with warnings.catch_warnings(action="ignore"):
            if seed.suffix in (".npy", ".npz"):
                expected = np.load(path) if seed.suffix == ".npy" else np.load(path)["x"]
            else:
                with Image.open(path) as image:
                    is_plain = image.size == (8, 8) and image.getexif().get(0x112, 1) == 1
                    if not is_plain or image.has_transparency_data or image.mode[0] == "I":
                        return "read as another image"
                    expected = np.asarray(image.convert("RGB"))[None]
        assert np.array_equal(np.load(output_path), expected), (
            f"the model's input differs from {path}"
        )
        return "read, correct"
