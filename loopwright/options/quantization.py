"""Quantization options, shared by `quantize` and `tune --quantize`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from loopwright import terminal
from loopwright.io.inputs import read_samples
from loopwright.options import BuildOptions, make_text_option
from loopwright.options.models import ImportedModel, check_image_options
from loopwright_runtime import UserError

if TYPE_CHECKING:
    from relay_like.quantizer import Report


@dataclass(frozen=True)
class QuantizationOptions:
    estimator: Annotated[
        str | None,
        make_text_option("NAME", "How ranges are chosen: mse, percentile or minmax [mse]."),
    ] = None
    keep_float: Annotated[
        list[str] | None,
        make_text_option("LAYER", "A layer to leave in float; * matches. Repeatable."),
    ] = None
    quantize_first: Annotated[
        bool | None, Option("--quantize-first", help="Quantize the first convolution too.")
    ] = None

    def quantize_model(
        self,
        model: ImportedModel,
        build: BuildOptions,
        progress: terminal.Progress,
        report: Callable[[Report], object] | None = None,
    ) -> ImportedModel:
        """Return `model` quantized with these options, calibrated on `build.samples`."""
        import relay_like

        if build.samples is None:
            raise UserError("calibration needs representative inputs: add --samples PATH")
        check_image_options(build)
        mod, params = relay_like.quantize(
            *model,
            read_samples(build.samples, model.inputs, build.images.preprocessor),
            target=build.settings["target"],
            estimator="mse" if self.estimator is None else self.estimator,
            keep_float=self.keep_float or (),
            quantize_first=bool(self.quantize_first),
            report=report,
            progress=progress,
        )
        return ImportedModel(mod, params)
