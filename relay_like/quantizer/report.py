"""The quantization report: the dtype and error of each layer, and the error of each output."""

from dataclasses import dataclass

from relay_like.ir.printer import quote_name


@dataclass(frozen=True)
class Layer:
    """A convolution or matmul. It has an `error` if its input has one int8 scale, else a `reason`.

    `error` is the relative error of the layer's result when only this layer is quantized.
    """

    name: str
    operator: str
    type: str
    error: float | None
    reason: str | None


@dataclass(frozen=True)
class Report:
    """The result of `quantize`. Errors are RMS values relative to the RMS of the float values."""

    estimator: str
    samples: int
    layers: tuple[Layer, ...]
    output_errors: dict[str, float]

    @property
    def summary(self) -> str:
        count = sum(layer.type == "int8" for layer in self.layers)
        samples = f"{self.samples} sample{'s' * (self.samples != 1)}"
        return f"{count} of {len(self.layers)} layers are int8 ({self.estimator} ranges, {samples})"

    def __str__(self) -> str:
        layers = (
            f"{x.type:8}{quote_name(x.name)}: {x.reason or f'error {x.error:.2%}'}"
            for x in self.layers
        )
        outputs = (
            f"output  {quote_name(name)}: error {x:.2%}" for name, x in self.output_errors.items()
        )
        return "\n".join([*layers, *outputs, self.summary])
