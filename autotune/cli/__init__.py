"""The `autotune` command. Flags go in, and text and an exit status come out."""

import codecs
import gc
import io
import signal
import sys
import warnings
from typing import Any

from ..core.errors import ArgumentError, AutotuneError, AutotuneWarning, ManifestError, UnsupportedError
from .commands import app
from .common import BAD_INPUT, FAILED, INTERRUPTED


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
