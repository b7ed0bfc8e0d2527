"""Every exception and warning that autotune raises."""

import difflib
import re
import warnings
from collections.abc import Iterable


class AutotuneError(Exception):
    """The base of autotune's exceptions."""

    detail = ""  # what its message is a summary of, such as a compiler's output


class DefinitionError(AutotuneError):
    """An op or a template is declared wrongly."""


class ArgumentError(AutotuneError, ValueError, RuntimeError):
    """A bad argument. PyTorch raises either base class for these, so handlers written for it keep working."""


class ManifestError(AutotuneError):
    """A manifest or a search-space file is wrong. The message has a `file:line: cause` line per mistake."""


class UnsupportedError(AutotuneError):
    """No kernel can serve this call, and PyTorch may not."""


class NotTunedError(AutotuneError):
    """The workload has no winner, and `on_miss` is `error`."""


class BuildError(AutotuneError):
    """A config could not be built."""


class MachineError(BuildError):
    """The compiler, the driver or the memory failed, which says nothing about a config."""


class CompilerMissingError(MachineError, UnsupportedError):
    """A kernel needs building, and the compiler is not installed."""


class CheckError(BuildError, UnsupportedError):
    """A kernel failed its check on this workload, or could not be checked."""


class MismatchError(DefinitionError, UnsupportedError):
    """A kernel declares a tensor with another shape or dtype than this workload's."""


class GridBarrierError(BuildError, UnsupportedError):
    """A kernel turned out to have a grid barrier, and those are turned off."""


class AutotuneWarning(UserWarning):
    """Something was worked around: a damaged cache file, a missing compiler, a busy card."""


def whole_message(error: BaseException) -> str:
    return f"{str(error).strip()}\n{error.detail if isinstance(error, AutotuneError) else ''}".strip()


_SHORTAGE = re.compile(
    r"can(no|')t allocate memory|out of memory|bad_alloc|ALLOC_FAILED|Killed signal|No space left", re.IGNORECASE
)


def is_shortage(error: BaseException) -> bool:
    """Of memory or disk, which PyTorch and its libraries report in many ways."""
    return isinstance(error, MemoryError) or _SHORTAGE.search(str(error).strip().partition("\n")[0]) is not None


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, AutotuneWarning, stacklevel=2)


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = sorted(set(known))
    near = difflib.get_close_matches(str(word), names, n=1)
    return f"did you mean {near[0]!r}?" if near else f"known: {', '.join(names) or 'none'}"
