"""Run a compiled float graph on the calibration samples, and record its tensors' statistics."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import numpy as np

import tir
from loopwright_runtime import RANDOM_STATE, UserError
from relay_like.builder import Options, Progress, Samples, assemble, plan_build
from relay_like.ir.expr import Array, Call, Expr, Module, State
from relay_like.params import validate_feeds
from relay_like.passes.precision.storage_dtypes import get_layer_name
from relay_like.quantizer.ranges import Histogram
from relay_like.quantizer.weights import compute_mean_input, specialize_layer
from relay_like.shapes import bind_symbols
from tir import sizes
from tir.ir.sizes import Bindings

MAX_RETAINED_SAMPLES = 8  # Errors are measured on this many leading samples.

Feeds = Mapping[str, Array]
Probe = Callable[[Feeds], Mapping[Expr, Array]]


@dataclass(frozen=True)
class Calibration:
    histograms: dict[Expr, Histogram]
    input_means: dict[Call, Array]  # Without the layers that are empty in every sample.
    sample_count: int
    retained_samples: list[Feeds]  # Each includes the states that it started from.


def validate_samples(graph: Module, samples: Samples) -> Iterator[Feeds]:
    """Yield each of `samples`. Raise `UserError` for a sample that `graph` does not accept."""
    if isinstance(samples, Mapping | str) or not isinstance(samples, Iterable):
        raise UserError(
            "`samples` must be a list of input dicts, [{name: array}, ...], not "
            f"{type(samples).__name__}"
        )
    sample_count = 0
    for sample_count, sample in enumerate(samples, 1):
        try:
            validate_feeds(graph, sample)
        except UserError as error:
            raise UserError(
                f"sample {sample_count} does not match the model's inputs: {error}"
            ) from None
        yield sample
    if not sample_count:
        raise UserError("`samples` is empty; pass at least one dict of representative inputs")


@contextmanager
def open_probe(graph: Module, tensors: Sequence[Expr], progress: Progress) -> Iterator[Probe]:
    """Compile `graph`, and yield a function that maps its feeds to the values of `tensors`.

    The feeds may include states; the others are reset. The values also include the data-dependent
    sizes, and the next values of `_list_carried_states`.
    """
    states = _list_carried_states(graph)
    size_values = [definition.value for definition in graph.main.size_definitions]
    distinct = list(dict.fromkeys([*tensors, *size_values, *(x.next_value for x in states)]))
    # Bypass `build`, which would warn about the host CPU regardless of the user's target.
    options = Options.of()
    plan = plan_build(graph.with_outputs(distinct), options)
    with assemble(plan.program, plan.choices, options, progress).load() as model:

        def run_sample(feeds: Feeds) -> Mapping[Expr, Array]:
            model.reset_state()
            model.set_seed(0)
            inputs = dict(feeds)
            model.set_state(
                {x.var.name: inputs.pop(x.var.name) for x in states if x.var.name in feeds}
            )
            return dict(zip(distinct, model.run(inputs), strict=True))

        yield run_sample


def _list_carried_states(graph: Module) -> list[State]:
    """Return the states that pass from one sample to the next: none if a state is a cache."""
    states = [state for state in graph.main.states if state.var.name != RANDOM_STATE]
    return states if all(x.var.shape == x.next_value.shape for x in states) else []


def bind_probed_symbols(graph: Module, feeds: Feeds, values: Mapping[Expr, Array]) -> Bindings:
    """Return the sizes of the run of `graph` on `feeds`, for which a probe returned `values`."""
    computed = {x.symbol: int(values[x.value]) for x in graph.main.size_definitions}
    return bind_symbols(graph, feeds) | computed


def _run_stream(
    graph: Module, probe: Probe, samples: Samples
) -> Iterator[tuple[Feeds, Mapping[Expr, Array]]]:
    """Run `samples` consecutively. Yield each one's feeds, with its states, and probed values."""
    states, carried = _list_carried_states(graph), dict[str, Array]()
    for sample in samples:
        feeds = {**carried, **sample}
        try:
            values = probe(feeds)
        except UserError:  # The state may have another batch size, or a full buffer.
            feeds, values = dict(sample), probe(sample)
        carried = {state.var.name: values[state.next_value] for state in states}
        yield feeds, values


def calibrate_tensors(
    graph: Module,
    probe: Probe,
    tensors: Sequence[Expr],
    layers: Iterable[Call],
    samples: Samples,
    progress: Progress,
) -> Calibration:
    """Collect statistics of `tensors` in one pass over `samples`, in constant memory.

    `tensors` includes the base tensor of the data of each of `layers`.
    """
    histograms = {tensor: Histogram() for tensor in tensors}
    input_means = _InputMeans(layers)
    sample_count, retained_samples = 0, list[Feeds]()
    runs = _run_stream(graph, probe, samples)
    for bindings, equal_sized in groupby(runs, lambda run: bind_probed_symbols(graph, *run)):
        shapes = {x: tir.substitute_sizes(x.shape, bindings) for x in histograms}
        tensor_sums = {
            tensor: np.zeros(sizes.to_static_shape(shape, "a tensor's shape"), np.float32)
            for tensor, shape in shapes.items()
        }
        previous_count = sample_count
        for sample_count, (feeds, values) in enumerate(equal_sized, previous_count + 1):
            for tensor, histogram in histograms.items():
                histogram.add_values(values[tensor])
                tensor_sums[tensor] += values[tensor]
                _check_finite(histogram, tensor, sample_count)
            # Copy the arrays, because a generator may reuse them.
            if sample_count <= MAX_RETAINED_SAMPLES:
                retained_samples.append({name: np.array(value) for name, value in feeds.items()})
            progress("calibrate", sample_count, sample_count + 1)
        input_means.add_samples(tensor_sums, sample_count - previous_count, bindings)
    return Calibration(histograms, input_means.means, sample_count, retained_samples)


def _check_finite(histogram: Histogram, tensor: Expr, sample_number: int) -> None:
    if not np.isfinite([histogram.low, histogram.high]).all():
        name = get_layer_name(tensor) if isinstance(tensor, Call) else "an input"
        raise UserError(
            f"sample {sample_number} produces NaN or inf at {name!r}, which int8 cannot "
            "represent: remove that sample, or add the tensor's consumers to keep_float"
        )


class _InputMeans:
    """The running mean of the vectors that each layer multiplies with its weights."""

    def __init__(self, layers: Iterable[Call]) -> None:
        self.means: dict[Call, Array] = {}
        self._vector_counts = dict.fromkeys(layers, 0)

    def add_samples(
        self, tensor_sums: Mapping[Expr, Array], sample_count: int, bindings: Bindings
    ) -> None:
        """Add `sample_count` samples with the sizes `bindings`, given their element-wise sums."""
        tensor_means = {tensor: total / sample_count for tensor, total in tensor_sums.items()}
        for layer in self._vector_counts:
            if (specialized := specialize_layer(layer, tensor_means, bindings)).size:
                mean, vector_count = compute_mean_input(specialized)
                self._vector_counts[layer] += vector_count * sample_count
                fraction = vector_count * sample_count / self._vector_counts[layer]
                self.means[layer] = self.means.get(layer, 0) * (1 - fraction) + mean * fraction
