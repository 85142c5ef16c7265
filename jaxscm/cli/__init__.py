"""The `jaxscm` command. Its flags are public, and its Python names are not."""

import contextlib
import os
import sys
import warnings
from typing import Annotated, Any

import typer

from jaxscm._core.disk_cache import enable_disk_cache
from jaxscm._core.errors import SolveError
from jaxscm._version import __version__
from jaxscm.cli.activations import activations
from jaxscm.cli.advice import for_the_command_line
from jaxscm.cli.curves import examples, solve
from jaxscm.cli.equilibrium import equilibrium
from jaxscm.cli.reproduce import reproduce
from jaxscm.cli.runs import fluctuations, simulate
from jaxscm.cli.sweep import sweep

_COMMANDS = solve, sweep, simulate, fluctuations, equilibrium, examples, reproduce, activations
_INTERRUPTED = 130  # What Typer returns after Ctrl-C.

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in _COMMANDS:
    app.command()(command)

# Typer bundles or imports Click, depending on its version, and exports only this subclass.
_UsageError: Any = typer.BadParameter.__base__


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Learning curves of two-layer networks under on-line SGD."""
    if version or context.invoked_subcommand is None:
        print(f"jaxscm {__version__}" if version else context.get_help())
        raise typer.Exit


def run() -> None:
    """The entry point of the process, which is ours alone and so may change JAX's settings."""
    # Without a place to keep programs, the command is slower but still right.
    with contextlib.suppress(OSError, ValueError):
        enable_disk_cache()
    if (code := main()) == _INTERRUPTED:  # XLA may be at work, and a normal exit would wait.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)


def main(arguments: list[str] | None = None) -> int:
    """Returns 0, or 1 for a run that failed, or 2 for bad input. Each message is one line."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
        try:
            return app(arguments, prog_name="jaxscm", standalone_mode=False) or 0
        except _UsageError as error:
            _complain("error", f"{error.format_message()} See --help.")
        except ValueError as error:
            _complain("error", error)
        except OSError as error:
            _complain("error", f"{error.filename}: {error.strerror}." if error.filename else error)
        except SolveError as error:
            _complain("error", error)
            return 1
    return 2


def _complain(level: str, message: object) -> None:
    print(f"{level}: {for_the_command_line(message)}", file=sys.stderr)
