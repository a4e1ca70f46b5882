"""Call llvmlite on a dedicated thread, where no signal handler can raise an exception.

Python runs signal handlers on the main thread, between any two calls. A KeyboardInterrupt inside
llvmlite's wrappers frees an object twice or leaves its global lock held, and a KeyboardInterrupt
inside a ctypes callback aborts the callback and is discarded. Every llvmlite call must therefore
use this module.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps

from loopwright_runtime import UserError
from loopwright_runtime.affinity import use_process_affinity

_STACK_BYTES = 8 << 20  # LLVM recurses deeply, and the program may have set a small default.
_stack_size_lock = threading.Lock()


def run_on_llvm_thread[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run on the LLVM thread. Interrupts are deferred until it returns."""

    @wraps(function)
    def call_and_wait(*args: P.args, **kwargs: P.kwargs) -> R:
        future: Future[R] = Future()

        def call_function() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        thread = threading.Thread(target=call_function, name="loopwright-llvm")
        try:
            _start_thread(thread)
            thread.join()
        finally:
            if thread.is_alive():
                thread.join()
        return future.result()

    return call_and_wait


def _start_thread(thread: threading.Thread) -> None:
    with _stack_size_lock, use_process_affinity():
        previous_bytes = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        except RuntimeError as error:
            raise UserError(
                f"cannot start a thread for LLVM ({error}): increase the process or memory limit"
            ) from None
        finally:
            threading.stack_size(previous_bytes)
