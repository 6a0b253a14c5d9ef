"""The `ctrserve` entry point. Commands import heavy libraries only when they run."""

import io
import itertools
import logging
import re
import signal
import sys
from types import FrameType

import typer

from embedding_backend.base.errors import Error, InputError
from serving.cli import (
    compact,
    convert,
    demo,
    inspect,
    loadtest,
    plan,
    predict,
    push,
    pushed,
    rollback,
    serve,
    train,
    update,
    verify,
)
from serving.cli.console import err

_STORE_URL = re.compile(r"(valkey|redis)s?://", re.IGNORECASE)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    train.train,
    convert.convert,
    serve.serve,
    predict.predict,
    inspect.inspect,
    verify.verify,
    plan.plan,
    update.update,
    compact.compact,
    rollback.rollback,
    push.push,
    pushed.pushed,
    pushed.drop,
):
    app.command()(command)
app.add_typer(loadtest.app, name="loadtest")


@app.callback()
def _about() -> None:
    """Serve click-through-rate models on Triton, with an exact embedding cache."""


def _exit_on_signal(number: int, _frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def _refuse_stray_urls(words: list[str]) -> None:
    """Refuse a store's URL anywhere but after --store.

    Any other error message would repeat the URL, with its password.
    """
    for before, word in itertools.pairwise(["", *words]):
        if _STORE_URL.search(word) and before != "--store" and not word.startswith("--store="):
            raise InputError("a store's URL goes after --store")


def main() -> None:
    """Run a command; a fault that the user can mend is one line and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a name's letters.
    logging.basicConfig(format="%(message)s")
    for package in ("embedding_backend", "serving"):
        logging.getLogger(package).setLevel(logging.INFO)
    # Exit through `finally` blocks, which remove half-written files and stop the server.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_on_signal)
    try:
        _refuse_stray_urls(sys.argv[1:])
        app()
    except Error as error:
        err.print(f"error: {error}")
        sys.exit(1)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        err.print("error: this command needs torch, which is not installed; the CPU image has none")
        sys.exit(1)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        err.print(f"error: {where}{error.strerror or error}")
        sys.exit(1)
