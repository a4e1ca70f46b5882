"""Read a model's inputs from files, or generate pseudo-random inputs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import filterfalse
from pathlib import Path

import numpy as np

from loopwright import terminal
from loopwright.io.images import ImagePreprocessor, is_image
from loopwright_runtime import TensorSpec, UserError
from loopwright_runtime.arrays import Array, Signature
from loopwright_runtime.files import expand_path
from loopwright_runtime.measurement.random_inputs import make_random_array

Feeds = dict[str, Array]
SAMPLE_SUFFIXES = (".npz", ".npy")


@dataclass(frozen=True)
class InputFiles:
    """The arrays and images read from input files, with or without an input name."""

    named: Feeds
    unnamed: list[Array]
    images: dict[str | None, list[Path]]
    preprocessor: ImagePreprocessor

    @staticmethod
    def from_paths(
        texts: Sequence[str], preprocessor: ImagePreprocessor | None = None
    ) -> InputFiles:
        """Read `texts`, each a PATH or NAME=PATH. Images for the same input form its batch."""
        files = InputFiles({}, [], {}, preprocessor or ImagePreprocessor())
        for input_name, path in map(_split_name_and_path, texts):
            if is_image(Path(path)):
                files.images.setdefault(input_name, []).append(Path(path))
                continue
            for name, array in _read_named_arrays(input_name, path):
                if name is None:
                    files.unnamed.append(array)
                elif files.named.setdefault(name, array) is not array:
                    raise _make_duplicate_error(name)
        if duplicates := [name for name in files.named if name in files.images]:
            raise _make_duplicate_error(duplicates[0])
        return files

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.named.items()}

    def make_feeds(self, inputs: Sequence[TensorSpec]) -> Feeds:
        """Return feeds validated against `inputs`.

        An unnamed array or image is accepted only if exactly one input is unassigned.
        """
        unassigned = [
            x.name for x in inputs if x.name not in self.named and x.name not in self.images
        ]
        unnamed_count = len(self.unnamed) + (None in self.images)
        if unnamed_count and (unnamed_count, len(unassigned)) != (1, 1):
            raise UserError(
                f"cannot assign {unnamed_count} unnamed arrays to {len(unassigned)} remaining "
                "inputs: pass NAME=FILE.npy, or an .npz keyed by name. "
                f"The model takes {', '.join(map(str, inputs)) or 'no inputs'}"
            )
        feeds = self.named | dict(zip(unassigned, self.unnamed, strict=False))
        specs = {spec.name: spec for spec in inputs}
        for input_name, files in self.images.items():
            name = unassigned[0] if input_name is None else input_name
            feeds[name] = (
                self._read_image_batch(files, specs[name]) if name in specs else np.empty(0)
            )
        for name in feeds.keys() & specs.keys():  # An .npy file cannot hold bfloat16.
            if (specs[name].dtype, feeds[name].dtype.name) == ("bfloat16", "float32"):
                feeds[name] = feeds[name].astype("bfloat16")
        signature = Signature({"inputs": list(map(asdict, inputs)), "outputs": []})
        return dict(zip(specs, signature.prepare_inputs(feeds), strict=True))

    def make_feeds_or_random(self, inputs: Sequence[TensorSpec]) -> Feeds:
        return (
            self.make_feeds(inputs)
            if self.named or self.unnamed or self.images
            else make_random_feeds(inputs)
        )

    def _read_image_batch(self, files: Sequence[Path], spec: TensorSpec) -> Array:
        batch_size = min(len(files), spec.max_shape[0]) if spec.shape else 0
        batch = next(self.preprocessor.read_batches(files, spec, batch_size))
        if len(files) > len(batch):
            raise UserError(
                f"{spec} cannot hold {len(files)} images: pass fewer images, or set --shape"
            )
        terminal.print_notice(
            self.preprocessor.describe_preprocessing(replace(spec, shape=batch.shape))
        )
        return batch


def _make_duplicate_error(name: str) -> UserError:
    return UserError(f"input {name!r} is specified twice: remove one value")


def _split_name_and_path(text: str) -> tuple[str | None, str]:
    """Split `text` as NAME=PATH at the first "=" that gives an existing path, if any."""
    splits = [(text[:index], text[index + 1 :]) for index, c in enumerate(text) if c == "="]
    name, path = next(
        (pair for pair in [(None, text), *splits] if os.path.exists(os.path.expanduser(pair[1]))),
        (None, text),
    )
    return name, expand_path(path)


def _read_named_arrays(name: str | None, path: str) -> list[tuple[str | None, Array]]:
    arrays = _load_arrays(path)
    if not arrays:
        raise UserError(f"{path!r} contains no arrays: save the inputs with numpy.savez")
    if name is not None and len(arrays) != 1:
        raise UserError(f"{path!r} contains {len(arrays)} arrays, but input {name!r} takes 1 array")
    return arrays if name is None else [(name, arrays[0][1])]


def _load_arrays(path: str) -> list[tuple[str | None, Array]]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file)
            if isinstance(loaded, np.ndarray):
                return [(None, loaded)]
            arrays = dict(loaded)
            if not all(isinstance(array, np.ndarray) for array in arrays.values()):
                raise ValueError("the zip archive has members that are not arrays")
    except OSError as error:
        raise UserError(f"cannot read {path!r}: {error.strerror or error}") from None
    except Exception:  # numpy propagates the exceptions of zipfile, zlib and its header parser.
        raise UserError(
            f"{path!r} is not a valid numeric .npz or .npy file: write the file with numpy.savez"
        ) from None
    return [(None, arrays["arr_0"])] if list(arrays) == ["arr_0"] else list(arrays.items())


def make_random_feeds(inputs: Sequence[TensorSpec]) -> Feeds:
    """Return deterministic pseudo-random values for `inputs` that are valid for any model.

    A dynamic input gets its typical shape.
    """
    random = np.random.default_rng(0)

    def make_values(spec: TensorSpec) -> Array:
        dtype = np.dtype(spec.dtype)
        if dtype.kind == "b" or "mask" in spec.name.lower():
            return np.ones(spec.typical_shape, dtype)
        if "float" in spec.dtype or dtype.itemsize == 1:
            return make_random_array(spec.typical_shape, spec.dtype, random)
        return np.zeros(spec.typical_shape, dtype)  # 0 is a valid index into any table.

    return {spec.name: make_values(spec) for spec in inputs}


def list_sample_files(path: str) -> list[Path]:
    """Return `[path]` for a file, or the sample files in that directory, sorted by name."""
    root = Path(expand_path(path))
    try:
        if not root.is_dir():
            return [root]
        visible = [file for file in sorted(root.iterdir()) if not file.name.startswith(".")]
    except OSError as error:
        raise UserError(f"cannot read {path!r}: {error.strerror}") from None
    if files := [
        file for file in visible if file.suffix.lower() in SAMPLE_SUFFIXES or is_image(file)
    ]:
        return files
    raise UserError(f"directory {path!r} has no samples: add .npz or .npy files, or images")


def find_first_array_sample(path: str | None) -> str | None:
    """Return the path of the first sample in `path` that is not an image, or None."""
    files = [] if path is None else list_sample_files(path)
    return next(map(str, filterfalse(is_image, files)), None)


def read_samples(
    path: str, inputs: Sequence[TensorSpec], preprocessor: ImagePreprocessor
) -> Iterator[Feeds]:
    """Yield feeds for `inputs` from the samples in `path`, lazily, as there may be thousands."""
    files = list_sample_files(path)
    if images := list(filter(is_image, files)):
        if len(inputs) != 1:
            raise UserError(f"the model has {len(inputs)} inputs, but images need 1: use .npz")
        terminal.print_notice(preprocessor.describe_preprocessing(inputs[0]))
        yield from (
            {inputs[0].name: batch} for batch in preprocessor.read_batches(images, inputs[0])
        )
        batch_size = max(inputs[0].min_shape[0], 1)
        if unused_count := len(images) % batch_size:
            terminal.print_notice(
                f"the last {unused_count} of {len(images)} images were not used: "
                f"a batch takes {batch_size}"
            )
    for file in filterfalse(is_image, files):
        input_files = InputFiles.from_paths([str(file)])
        try:
            yield input_files.make_feeds(inputs)
        except UserError as error:
            raise UserError(
                f"sample {str(file)!r} does not match the model's inputs: {error}"
            ) from None
