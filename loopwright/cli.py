"""The `loopwright` entry point: command dispatch and error reporting.

Only the selected command is imported, so `--help` does not import numpy.
"""

import ast
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from loopwright.terminal import enable_notices, print_error

USER_ERROR_EXIT_CODE = 2
COMMANDS = {  # command name (also its function's name) -> module in `loopwright.commands`
    "demo": "demo",
    "compile": "compile",
    "quantize": "quantize",
    "run": "run",
    "generate": "generate",
    "bench": "bench",
    "profile": "profile",
    "explain": "explain",
    "compare": "compare",
    "tune": "tune",
    "log": "log",
    "tracker": "lab",
    "boards": "lab",
    "certificate": "lab",
}


def _read_docstring(name: str) -> str | None:
    """Return the docstring of the command `name` without importing its module."""
    source = Path(__file__).with_name("commands") / f"{COMMANDS[name]}.py"
    functions = (x for x in ast.parse(source.read_bytes()).body if isinstance(x, ast.FunctionDef))
    return next(ast.get_docstring(function) for function in functions if function.name == name)


def _create_application() -> typer.Typer:
    app = typer.Typer(
        help="Compile trained networks into fast, self-contained CPU libraries.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(lambda: None)  # Otherwise typer treats a single command as the whole program.
    return app


def _run_command(name: str, arguments: Sequence[str]) -> None:
    from loopwright.options import expand_option_groups
    from loopwright_runtime import UserError
    from loopwright_runtime.files import describe_os_error

    app = _create_application()
    module = importlib.import_module(f"loopwright.commands.{COMMANDS[name]}")
    app.command(name)(expand_option_groups(getattr(module, name)))
    try:
        app(arguments, prog_name="loopwright")
    except UserError as error:
        print_error(str(error))
        sys.exit(USER_ERROR_EXIT_CODE)
    except OSError as error:  # Such as a report redirected to a full disk.
        subject = "input or output" if error.filename is None else f"access to {error.filename!r}"
        print_error(f"{subject} failed: {describe_os_error(error)}")
        # Python flushes standard output at exit, and would report the same failure again.
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        sys.exit(USER_ERROR_EXIT_CODE)
    except MemoryError:
        print_error("not enough memory: use smaller input shapes, or a machine with more memory")
        sys.exit(USER_ERROR_EXIT_CODE)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that `arguments` selects (default: `sys.argv[1:]`), or print the usage."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Its file descriptor was closed before Python started.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    argv = list(sys.argv[1:] if arguments is None else arguments)
    while argv[:1] == ["--"]:
        del argv[0]
    if argv and argv[0] in COMMANDS:
        enable_notices()
        _run_command(argv[0], argv)
        return
    listing = _create_application()
    for name in COMMANDS:
        listing.command(name, help=_read_docstring(name))(lambda: None)
    listing(argv, prog_name="loopwright")
