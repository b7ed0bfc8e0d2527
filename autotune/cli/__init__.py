"""The `autotune` command. PyTorch is imported late, so that `--help` is quick and workers load beside us."""

import codecs
import gc
import io
import signal
import sys
import warnings
from typing import Any

import typer

from ..core.errors import ArgumentError, AutotuneError, AutotuneWarning, ManifestError, UnsupportedError
from . import bench, cache, report, workloads
from .common import BAD_INPUT, FAILED, INTERRUPTED

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    help="An auto-tuner for TileLang kernels.",
)
app.command()(workloads.tune)
app.command()(bench.bench)
app.command()(report.report)
app.command(context_settings={"allow_interspersed_args": False})(workloads.record)  # later flags are the program's
app.command("ops")(workloads.list_ops)
app.add_typer(cache.app, name="cache")


def _show_warning(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
    print(f"warning: {message}" if category is AutotuneWarning else f"{category.__name__}: {message}", file=sys.stderr)


def _spell_in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].replace("µ", "u")
    return text.encode("ascii", "backslashreplace").decode(), error.end


def main() -> None:
    codecs.register_error("autotune", _spell_in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="autotune")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    warnings.showwarning = _show_warning
    try:
        app(prog_name="autotune")
    except AutotuneError as error:
        print(error if isinstance(error, ManifestError) else f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, ManifestError | ArgumentError | UnsupportedError) else FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        gc.freeze()  # spares the exit a search for cycles through all of PyTorch
