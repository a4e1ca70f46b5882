"""Command-line options, defined once and shared by all commands.

A command parameter whose type is a dataclass, such as `SourceOptions`, expands to its fields.
"""

import functools
import inspect
import math
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from itertools import chain
from typing import Annotated, Any, Literal

from typer import Argument, Option

from loopwright.io.images import ImagePreprocessor
from loopwright.options.shapes import MAX_SIZE, SizeRange, parse_shape, parse_size
from loopwright_runtime import UserError
from loopwright_runtime.native import MAX_THREADS

MAX_SECONDS = 86_400


def make_text_option(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


def _check_duration(seconds: float) -> float:
    if not 0 <= seconds <= MAX_SECONDS:
        raise UserError(f"--seconds must be from 0 to {MAX_SECONDS}, not {seconds}")
    return seconds


Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Threads = Annotated[
    int | None,
    Option(
        min=1,
        max=MAX_THREADS,
        metavar="N",
        help="Threads to schedule for and run with [all cores; 4 to schedule for a named CPU].",
    ),
]
Inputs = Annotated[
    list[str] | None,
    make_text_option(
        "FILE", "An .npz keyed by input name, an .npy, an image or NAME=FILE [pseudo-random]."
    ),
]
Seconds = Annotated[
    float, Option(metavar="S", callback=_check_duration, help="Measurement duration.")
]
Runs = Annotated[
    int | None, Option(min=1, max=10**7, metavar="N", help="Time this many runs, not --seconds.")
]
Seed = Annotated[
    int, Option(min=0, max=2**64 - 1, metavar="N", help="The seed of random operators.")
]
LibraryPath = Annotated[
    str,
    make_text_option(
        "FILE", "The library to write. Its C header goes beside it.", "--output", "-o"
    ),
]


@dataclass(frozen=True)
class SourceOptions:
    """Options that specify a model file and its import settings."""

    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="An .onnx or .pt2 file, a language model's hub name or directory, or a library.",
        ),
    ]
    shape: Annotated[
        list[str] | None,
        make_text_option(
            "NAME=1x3x224x224", "An input's shape; a size may be a range. Repeatable."
        ),
    ] = None
    dim: Annotated[
        list[str] | None,
        make_text_option("NAME=N", "A symbolic dimension's size, or range: 1..512. Repeatable."),
    ] = None
    cut: Annotated[
        list[str] | None,
        make_text_option("TENSOR", "Make this tensor an output, in place of the model's."),
    ] = None
    cut_input: Annotated[
        list[str] | None,
        make_text_option("TENSOR", "Make this tensor an input, in place of its nodes. Repeatable."),
    ] = None
    state: Annotated[
        list[str] | None,
        make_text_option("IN=OUT", "Keep input IN as state, whose next value is OUT. Repeatable."),
    ] = None
    max_dynamic_size: Annotated[
        int | None,
        Option(min=1, max=MAX_SIZE, metavar="N", help="Bound each unbounded data-dependent size."),
    ] = None
    max_length: Annotated[
        int | None,
        Option(min=1, max=MAX_SIZE, metavar="N", help="A language model's token limit [2048]."),
    ] = None
    weights: Annotated[
        Literal["int8", "int4"] | None,
        Option(help="Quantize the weights of matmuls and embeddings, in blocks."),
    ] = None

    @property
    def state_pairs(self) -> dict[str, str]:
        return _parse_assignments("--state", self.state, str, "h_in=h_out")

    @property
    def shapes(self) -> dict[str, tuple[int | SizeRange, ...]]:
        example = "input=1x3x224x224, or with a range as input=1..8x3x224x224"
        return _parse_assignments("--shape", self.shape, parse_shape, example)

    @property
    def dims(self) -> dict[str, int | SizeRange]:
        example = "batch=1, or with a range as batch=1..8"
        return _parse_assignments("--dim", self.dim, parse_size, example)

    @property
    def has_ranges(self) -> bool:
        sizes = chain(self.dims.values(), *self.shapes.values())
        return any(isinstance(size, SizeRange) for size in sizes)


@dataclass(frozen=True)
class ImageOptions:
    """Options for converting the images in --inputs and --samples to arrays."""

    fit: Annotated[
        str | None,
        make_text_option("HOW", "Images: crop, stretch or pad to the input's size [crop]."),
    ] = None
    crop: Annotated[
        float | None, make_text_option("FRACTION", "Images: center crop, such as 0.875 [1].")
    ] = None
    mean: Annotated[
        str | None, make_text_option("A,B,C", "Images: subtracted from pixel / 255 [ImageNet's].")
    ] = None
    std: Annotated[
        str | None, make_text_option("A,B,C", "Images: divisor after --mean [ImageNet's].")
    ] = None
    bgr: Annotated[bool | None, Option("--bgr", help="Images: BGR channel order.")] = None

    @property
    def preprocessor(self) -> ImagePreprocessor:
        return ImagePreprocessor(
            _parse_floats("--mean", self.mean),
            _parse_floats("--std", self.std),
            bool(self.bgr),
            "crop" if self.fit is None else self.fit.strip().lower(),
            1.0 if self.crop is None else self.crop,
        )


@dataclass(frozen=True)
class BuildOptions:
    """Options that control compilation."""

    target: Annotated[
        str | None, make_text_option("T", 'The CPU, as in "llvm -mcpu=neoverse-n1" [this one].')
    ] = None
    threads: Threads = None
    log: Annotated[str | None, make_text_option("FILE", "A tuning log.")] = None
    strict: Annotated[
        bool | None, Option("--strict", help="Fail if the log leaves any kernel untuned.")
    ] = None
    precision: Annotated[
        str | None, make_text_option("P", "fp32, fp16 on Arm or bf16 on x86 [fp32].")
    ] = None
    samples: Annotated[
        str | None,
        make_text_option("PATH", "Typical inputs: an .npz, .npy or image, or a directory of them."),
    ] = None
    disable: Annotated[
        list[str] | None,
        make_text_option("PASS", "Passes or algorithms to disable, such as winograd."),
    ] = None
    images: ImageOptions = field(default_factory=ImageOptions)

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments of `relay_like.build` that depend on no model or file."""
        return {
            "target": "llvm" if self.target is None else self.target,
            "threads": self.threads,
            "disabled_passes": " ".join(self.disable or ()).replace(",", " ").split(),
            "precision": "fp32" if self.precision is None else self.precision,
        }


def list_set_options(group: Any) -> list[str]:
    """Return the command-line names of the options in the dataclass `group` that are set."""
    options = [option.name for option in fields(group) if option.default is None]
    return [f"--{name.replace('_', '-')}" for name in options if getattr(group, name) is not None]


def _parse_floats(option: str, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    tokens = unicodedata.normalize("NFKC", text).strip().strip("()[]").replace(",", " ").split()
    try:
        numbers = tuple(map(float, tokens))
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise UserError(
            f"cannot parse {option} {text!r}: expected a value such as 0.5 or 0.485,0.456,0.406"
        )
    return numbers


def _parse_assignments[Value](
    option: str, texts: list[str] | None, parse: Callable[[str], Value], example: str
) -> dict[str, Value]:
    values_by_name: dict[str, Value] = {}
    for text in texts or ():
        name, _, value_text = text.rpartition("=")  # A name may contain "=".
        try:
            if not name.strip() or not value_text.strip():
                raise ValueError(text)
            value = parse(value_text)
        except UserError as error:
            raise UserError(f"cannot read {option} {text!r}: {error}") from None
        except ValueError:
            raise UserError(
                f"cannot parse {option} {text!r}: expected a value such as {example}"
            ) from None
        if values_by_name.setdefault(name, value) != value:
            raise UserError(f"{option} assigns two values to {name!r}: remove one value")
    return values_by_name


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)


def _flatten_parameters(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        yield from (
            _flatten_parameters(parameter.annotation) if _is_group(parameter) else [parameter]
        )


def _call_with_groups(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    return function(
        *(
            _call_with_groups(x.annotation, values) if _is_group(x) else values[x.name]
            for x in parameters
        )
    )


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` for typer, expanding each dataclass parameter into its fields."""

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        _call_with_groups(command, values)

    flat = [
        parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in _flatten_parameters(command)
    ]
    run_command.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run_command
