"""Search for faster schedules by measuring them, and record the results in a tuning log."""

from typing import TYPE_CHECKING

from loopwright_runtime.lazy import make_lazy_getattr

__all__ = ["Device", "Host", "Progress", "Remote", "Report", "best_knobs", "tune", "tune_kernel"]

if TYPE_CHECKING:
    from autotune.kernel_tuner import best_knobs, tune_kernel
    from autotune.measurement.device import Device, Host
    from autotune.report import Progress, Report
    from autotune.rpc.client.remote import Remote
    from autotune.tuner import tune
else:
    _MODULES = ["measurement.device", "report", "kernel_tuner", "tuner", "rpc.client.remote"]
    __getattr__ = make_lazy_getattr(__name__, __all__, _MODULES)
