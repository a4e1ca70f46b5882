"""Import, build or load the model that a command's options specify."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from loopwright import terminal
from loopwright.io.images import is_image
from loopwright.io.inputs import (
    Feeds,
    InputFiles,
    find_first_array_sample,
    list_sample_files,
    read_samples,
)
from loopwright.options import BuildOptions, SourceOptions, list_set_options
from loopwright.options.shapes import SizeRange
from loopwright.terminal import Progress
from loopwright_runtime import Model, TensorSpec, UserError, load
from loopwright_runtime.arrays import Array
from loopwright_runtime.files import expand_path

if TYPE_CHECKING:
    from autotune import Remote
    from relay_like import Module
    from relay_like.inspection.explain import Explanation
    from tir import Size
    from tir.linker.library import Library

TORCH_SUFFIXES = (".pt2", ".pt", ".pth")


class ImportedModel(NamedTuple):
    mod: Module
    params: dict[str, Array]

    @property
    def inputs(self) -> list[TensorSpec]:
        from tir.linker.program import EntryPoint, StateTensor, TensorType

        free = (var for var in self.mod.main.params if var.name not in self.params)
        types = [TensorType(var.name, var.shape, var.dtype) for var in free]
        states = [
            StateTensor(x.var.name, x.var.shape, x.var.dtype, x.next_value.shape, (), False)
            for x in self.mod.main.states
        ]
        return list(EntryPoint("main", types, (), (), states=states).input_specs)

    def make_feeds(self, input_files: InputFiles) -> Feeds:
        """Return feeds from `input_files` (default: pseudo-random), checked against the ranges."""
        from relay_like.shapes import bind_symbols

        feeds = input_files.make_feeds_or_random(self.inputs)
        bind_symbols(self.mod, feeds)
        return feeds


def is_library(path: str) -> bool:
    """Return whether `path` names a shared library, possibly versioned (libm.so.1.0.0)."""
    suffixes = Path(expand_path(path).lower()).suffixes
    return ".so" in suffixes and suffixes[-1] not in (".onnx", *TORCH_SUFFIXES)


def is_checkpoint(source: SourceOptions) -> bool:
    """Return whether `source` names a language model's directory, or a model on the hub."""
    path = Path(expand_path(source.model))
    if os.path.lexists(path):
        return os.path.isdir(path) and os.path.exists(path / "config.json")
    if is_library(source.model) or path.suffix.lower() in (".onnx", *TORCH_SUFFIXES):
        return False
    # A hub name may contain dots, as in "Qwen/Qwen2.5-0.5B", but so does a misspelled file name.
    is_local_file = path.suffix and os.path.isdir(path.parent) and source.max_length is None
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source.model)) and not is_local_file


def import_model(
    source: SourceOptions,
    build: BuildOptions,
    progress: Progress,
    input_shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> ImportedModel:
    """Import the model that `source` specifies, and quantize its weights if `source` says so."""
    if not is_checkpoint(source):
        imported = _import_graph_file(source, build, progress, input_shapes or {})
    else:
        progress("import", 0, 1)
        imported = _import_checkpoint(source)
    if source.weights is None:
        return imported
    import relay_like

    progress("quantize", 0, 1)
    samples = make_build_arguments(imported, build)["samples"]
    bits = int(source.weights.removeprefix("int"))
    return ImportedModel(*relay_like.quantize_weights(*imported, bits, samples=samples))


def _import_checkpoint(source: SourceOptions) -> ImportedModel:
    import relay_like

    if unused := [x for x in list_set_options(source) if x not in ("--max-length", "--weights")]:
        raise UserError(f"{unused[0]} does not apply to a language model: remove the option")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would overwrite our own.
    return ImportedModel(
        *relay_like.from_transformers(expand_path(source.model), source.max_length)
    )


def _import_graph_file(
    source: SourceOptions,
    build: BuildOptions,
    progress: Progress,
    input_shapes: Mapping[str, tuple[int, ...]],
) -> ImportedModel:
    """Import the .onnx or .pt2 file of `source`.

    Input shapes come from --shape, then `input_shapes`, then --samples, in order of precedence. If
    an option specifies a range, only the options are used, so that input files do not make that
    dimension static.
    """
    path, shapes = expand_path(source.model), {**input_shapes, **source.shapes}
    if is_library(path):
        raise UserError(f"{path!r} is already compiled: pass the .onnx or .pt2 file")
    if os.path.isdir(path):
        raise UserError(
            f"the directory {path!r} has no config.json: pass a language model's directory, or an "
            ".onnx or .pt2 file"
        )
    if source.max_length is not None:
        raise UserError(
            f"--max-length applies only to a language model, but {path!r} is neither a hub name "
            "nor a directory with a config.json: for a model file, use --dim"
        )
    if source.has_ranges:
        progress("import", 0, 1)
        return _import_file(path, source, source.shapes)
    sample = find_first_array_sample(build.samples)
    sample_shapes = {} if sample is None else InputFiles.from_paths([sample]).shapes
    progress("import", 0, 1)
    try:
        return _import_file(path, source, sample_shapes | shapes)
    except UserError as error:
        if sample_shapes.keys() <= shapes.keys():
            raise
        raise UserError(f"{error}\nInput shapes were read from the sample {sample!r}.") from None


def _import_file(
    path: str, source: SourceOptions, shapes: Mapping[str, Sequence[int | SizeRange]]
) -> ImportedModel:
    import relay_like
    from relay_like.state import make_stateful

    def convert_size(size: int | SizeRange) -> Size:
        return relay_like.Dim(*size) if isinstance(size, SizeRange) else size

    shape = {name: tuple(map(convert_size, sizes)) for name, sizes in shapes.items()}
    dims = {name: convert_size(size) for name, size in source.dims.items()}
    options: dict[str, Any] = {"dims": dims, "max_dynamic_size": source.max_dynamic_size}
    if Path(path).suffix.lower() not in TORCH_SUFFIXES:
        options |= {"inputs": source.cut_input, "outputs": source.cut, "state": source.state_pairs}
        return ImportedModel(*relay_like.from_onnx(path, shape, **options))
    if source.cut or source.cut_input:
        option = "--cut" if source.cut else "--cut-input"
        raise UserError(f"{option} applies only to ONNX models: remove it for a .pt2 file")
    mod, params = relay_like.from_pytorch(path, shape=shape, **options)
    return ImportedModel(make_stateful(mod, source.state_pairs) if source.state else mod, params)


def make_build_arguments(imported: ImportedModel, build: BuildOptions) -> dict[str, Any]:
    """Return the keyword arguments for `relay_like.build` or `.explain` from `build`."""
    path, preprocessor = build.samples, build.images.preprocessor
    return build.settings | {
        "tuning_log": build.log,
        "strict": bool(build.strict),
        "samples": None if path is None else read_samples(path, imported.inputs, preprocessor),
    }


def quantize_for_accelerator(
    imported: ImportedModel, build: BuildOptions, progress: Progress
) -> tuple[ImportedModel, BuildOptions]:
    """Calibrate a float model on --samples if the target has an accelerator, which needs int8."""
    import relay_like
    from relay_like.passes.precision.quantized_values import is_quantized
    from tir import Target

    target = Target.parse(build.settings["target"])
    if target.accelerator is None or is_quantized(imported.mod):
        return imported, build
    if build.samples is None:
        raise UserError(
            f"no layer can run on the accelerator {target.accelerator} in float: add --samples "
            "PATH, on which the model is quantized"
        )
    samples = make_build_arguments(imported, build)["samples"]
    quantized = relay_like.quantize(*imported, samples, target=target, progress=progress)
    return ImportedModel(*quantized), replace(build, samples=None)


def build_library(imported: ImportedModel, build: BuildOptions, progress: Progress) -> Library:
    import relay_like

    imported, build = quantize_for_accelerator(imported, build, progress)
    return relay_like.build(*imported, **make_build_arguments(imported, build), progress=progress)


def explain_build(imported: ImportedModel, build: BuildOptions, progress: Progress) -> Explanation:
    import relay_like

    imported, build = quantize_for_accelerator(imported, build, progress)
    progress("optimize", 0, 1)
    return relay_like.explain(*imported, **make_build_arguments(imported, build))


def apply_remote_target(build: BuildOptions, remote: Remote | None) -> BuildOptions:
    """Return `build` with the target of `remote`, unless --target is set."""
    return replace(build, target=remote.target) if remote and build.target is None else build


def check_image_options(build: BuildOptions, has_images: bool = False) -> None:
    """Raise `UserError` if `build` has image options but no input or sample is an image."""
    if (unused := list_set_options(build.images)) and not has_images:
        samples = () if build.samples is None else list_sample_files(build.samples)
        if not any(map(is_image, samples)):
            raise UserError(
                f"options such as {unused[0]} are for images, but no input or sample is an "
                "image: remove the option"
            )


def load_inputs(inputs: Sequence[str] | None, build: BuildOptions) -> InputFiles:
    input_files = InputFiles.from_paths(inputs or (), build.images.preprocessor)
    check_image_options(build, bool(input_files.images))
    return input_files


@contextmanager
def open_model(
    source: SourceOptions,
    build: BuildOptions,
    inputs: Sequence[str] | None,
    remote: Remote | None = None,
    seed: int = 0,
) -> Iterator[tuple[Model, Feeds]]:
    """Yield the loaded model of `source`, compiled if necessary, and feeds from `inputs`.

    The feeds are validated before compilation starts.
    """
    input_files = load_inputs(inputs, build)
    if is_library(source.model):
        if unused := [
            name
            for name in (*list_set_options(source), *list_set_options(build))
            if name != "--threads"
        ]:
            raise UserError(
                f"{source.model!r} is already compiled, so {' and '.join(unused)} cannot be "
                "applied: pass the .onnx or .pt2 file instead"
            )
        model = (remote.load if remote else load)(source.model, build.threads)
        feeds = input_files.make_feeds_or_random(model.inputs)
    else:
        with terminal.show_progress() as progress:
            imported = import_model(source, build, progress, input_files.shapes)
            feeds = imported.make_feeds(input_files)
            library = build_library(imported, apply_remote_target(build, remote), progress)
            progress("link", 0, 1)
            model = remote.load(library, build.threads) if remote else library.load(build.threads)
    with model:
        model.set_seed(seed)
        yield model, feeds
