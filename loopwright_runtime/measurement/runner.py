"""Run trials in a child process with a timeout, so that a crash or hang fails only one trial."""

import json
from collections.abc import Mapping

from loopwright_runtime.child_process import ChildDiedError, ChildProcess, serve_requests
from loopwright_runtime.measurement.measure import TrialMeasurer
from loopwright_runtime.measurement.trial import Result, Trial
from loopwright_runtime.sandbox import Sandbox


class Runner:
    """Runs one trial at a time. The child writes no file and inherits no LOOPWRIGHT_* variable."""

    def __init__(self, sandbox: Sandbox | None = None) -> None:
        self._sandbox = sandbox
        self._child: ChildProcess | None = None

    def run(self, trial: Trial, paths: Mapping[str, str]) -> Result:
        """Run `trial` in the child process. `paths` maps each blob digest to its file."""
        child = self._child = self._child or ChildProcess(__name__, sandbox=self._sandbox)
        request = {
            "trial": trial.to_json(),
            "paths": {digest: str(paths[digest]) for digest in trial.blobs},
        }
        result = None
        try:
            result = Result.from_json(
                child.send_request(json.dumps(request).encode(), trial.timeout)
            )
        except TimeoutError:
            result = Result(
                "timeout",
                f"the trial exceeded its timeout of {trial.timeout:g} s: increase "
                "--timeout (timeout= in Python)",
            )
        except ChildDiedError as error:
            result = Result("crashed", f"the kernel's process {error}")
        finally:
            if result is None or result.status != "ok":  # the child's memory may be corrupt
                self.close()
        return result

    def interrupt_trial(self) -> None:
        """Kill the running trial, which then reports a crash. Any thread may call this."""
        if child := self._child:
            child.kill()

    def close(self) -> None:
        """Terminate the child process. The next trial restarts it."""
        child, self._child = self._child, None
        if child:
            child.close()


def main() -> None:
    measurer = TrialMeasurer()

    def handle_request(message: bytes) -> bytes:
        request = json.loads(message)
        trial = Trial.from_json(request["trial"])
        return measurer.measure_trial(trial, request["paths"]).to_json().encode()

    serve_requests(handle_request)
