"""The child process in which a board loads, runs and times whole models for a client."""

import json
import math
import signal
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopwright_runtime.child_process import serve_requests
from loopwright_runtime.description import TensorSpec
from loopwright_runtime.errors import UserError
from loopwright_runtime.memory import Array, Shape
from loopwright_runtime.model import Model, load
from loopwright_runtime.native import Context

MODEL_CALLS = (
    *("load", "shapes", "run", "measure", "reports"),
    *("reset_state", "get_state", "set_state", "set_seed"),
)


class _ModelServer:
    def __init__(self) -> None:
        self._loaded: dict[int, Model] = {}
        self._last_run_ids: dict[int, int] = {}  # of the models whose latest call was a run
        self._is_measuring = False

    def handle_request(self, message: bytes) -> bytes:
        request = json.loads(message)
        try:
            return json.dumps(self._execute_call(**request)).encode()
        except (UserError, OSError, MemoryError) as error:
            return json.dumps({"refusal": str(error) or "the board ran out of memory"}).encode()

    def handle_interrupt(self, *_: object) -> None:
        """Stop the current call. A run gets no exception, which could follow its state update."""
        if self._is_measuring:
            self._is_measuring = False
            raise UserError("the measurement was interrupted")
        for model in self._loaded.values():
            model._call_library(Context.interrupt_run)

    def _execute_call(
        self, call: str, arguments: Mapping[str, Any], library: str, inputs: str, output: str
    ) -> dict[str, Any]:
        """Execute one of `MODEL_CALLS`, and return the thread count and the output's shapes.

        The agent chooses the paths `library`, `inputs` and `output`. The client supplies
        `arguments`.
        """
        model = self._get_model(arguments, library)
        arrays: list[Array] = []
        if call == "reset_state":
            model.reset_state()
        elif call == "get_state":
            arrays = list(model.get_state().values())
        elif call == "set_state":
            specs = [model.states[index] for index in arguments["states"]]
            model.set_state(_read_feeds(inputs, specs, arguments["shapes"]))
        elif call == "set_seed":
            model.set_seed(arguments["seed"])
        elif call == "reports":
            text = json.dumps([report.to_dict() for report in model.get_accelerator_reports()])
            arrays = [np.frombuffer(text.encode(), np.uint8)]
        elif call != "load":
            arrays = self._call_entry(model, call, arguments, inputs)
        with open(output, "xb") as file:
            for array in arrays:
                file.write(array.reshape(-1).view(np.uint8).data)
        return {"threads": model.threads, "shapes": [array.shape for array in arrays]}

    def _get_model(self, arguments: Mapping[str, Any], library: str) -> Model:
        """Return the client's model, in the state that the client has last seen."""
        self._loaded = {
            model_id: model
            for model_id, model in self._loaded.items()
            if model_id in arguments["open"]
        }
        model_id = arguments["model"]
        if model_id not in self._loaded:
            if recovery := arguments.get("recovery"):
                raise UserError(
                    "the model's state was lost, because its board disconnected or its process "
                    f"ended: call {recovery} to start again"
                )
            self._loaded[model_id] = load(library, arguments["threads"], arguments["cores"])
            self._loaded[model_id].set_seed(arguments.get("seed", 0))
        model = self._loaded[model_id]
        if self._last_run_ids.pop(model_id, None) not in (None, arguments.get("acknowledged")):
            model._call_library(Context.revert_run)
        return model

    def _call_entry(
        self, model: Model, call: str, arguments: Mapping[str, Any], inputs: str
    ) -> list[Array]:
        entry = model._get_entry(arguments["entry"])
        specs = entry.signature.inputs
        shapes = arguments.get("shapes") or [spec.max_shape for spec in specs]
        if call == "shapes":
            output_shapes, _ = model._compute_shapes(entry, shapes)
            return [np.array(shape, np.int64) for shape in output_shapes]
        feeds = _read_feeds(inputs, specs, shapes)
        if call == "run":
            outputs = model.run(feeds, entry=entry.name)
            if "run_id" in arguments:
                self._last_run_ids[arguments["model"]] = arguments["run_id"]
            return outputs
        try:
            self._is_measuring = True
            return [model._measure_runs(feeds, entry=entry.name, **arguments["options"])]
        finally:
            self._is_measuring = False


def _read_feeds(
    path: str, specs: Sequence[TensorSpec], shapes: Sequence[Shape]
) -> dict[str, Array]:
    feeds = {}
    with open(path, "rb") as file:
        for spec, shape in zip(specs, shapes, strict=True):
            flat = np.fromfile(file, np.uint8, math.prod(shape) * np.dtype(spec.dtype).itemsize)
            feeds[spec.name] = flat.view(spec.dtype).reshape(shape)
    return feeds


def main() -> None:
    server = _ModelServer()
    signal.signal(signal.SIGINT, server.handle_interrupt)
    serve_requests(server.handle_request)
