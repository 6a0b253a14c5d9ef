"""`ctrserve loadtest`: the programs in the package `loadtests`, which parse their own options.

Each takes over the process with a fresh interpreter, since locust must patch the standard library
before anything else imports it.
"""

import os
import sys

import typer

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Put a server under load.")


def _add(name: str, module: str, summary: str) -> None:
    settings = {"allow_extra_args": True, "ignore_unknown_options": True}

    @app.command(name, help=summary, add_help_option=False, context_settings=settings)
    def command(context: typer.Context) -> None:
        # Without -P, a folder of the user's that is named `loadtests` would be imported instead.
        os.execv(sys.executable, [sys.executable, "-P", "-m", module, *context.args])


_add("capacity", "loadtests.capacity", "Find the highest rate that holds a p99 latency.")
_add("run", "loadtests.run", "Send a constant, ramping or spiking rate, with locust.")
_add("perf-input", "loadtests.perf_input", "Write an input file for perf_analyzer.")
