"""Validate output paths and write output files."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from loopwright_runtime import UserError
from loopwright_runtime.arrays import Array
from loopwright_runtime.files import expand_path, write_atomically


def check_destination(path: str, input_paths: Sequence[str | None]) -> None:
    """Raise `UserError` if `path` cannot be written or is one of `input_paths`."""
    name = expand_path(path)
    directory = os.path.dirname(os.path.realpath(name))
    if name.endswith(os.sep) or os.path.isdir(name):
        raise UserError(f"cannot write {name!r}: the path is a directory, so specify a file name")
    if not os.path.isdir(directory):
        raise UserError(f"cannot write {name!r}: the parent directory does not exist")
    for text in filter(None, input_paths):
        for source in {text, text.partition("=")[2], text.rpartition("=")[2]} - {""}:
            if os.path.realpath(expand_path(source)) == os.path.realpath(name):
                raise UserError(f"{name!r} is an input of this command: write to another file")


def write_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    """Write `outputs` to `path` as an .npz keyed by name, or as an .npy if it has that suffix.

    These formats have no bfloat16, so such an output is written as float32.
    """
    outputs = {
        k: x.astype("float32") if x.dtype.name == "bfloat16" else x for k, x in outputs.items()
    }
    with write_atomically(path) as file:
        if path.lower().endswith(".npy"):
            if len(outputs) != 1:
                raise UserError(
                    f"an .npy file stores 1 array, but the model has {len(outputs)} outputs: "
                    "write an .npz"
                )
            # Given a real file, numpy writes through C's stdio and loses the errno of a failure.
            np.save(SimpleNamespace(write=file.write), next(iter(outputs.values())))
            return
        # numpy.savez takes names as keywords, and reserves "file" and "allow_pickle".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
