"""Where caches go by default: in the home folder or, on a machine that gives us none to write in, a temporary one."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path


def _can_write(folder: Path) -> bool:
    """Whether files could be put there, once it has been made."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    return folder.is_absolute() and os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


@cache
def _stand_in() -> Path:
    """Ours alone, since code is loaded from it. Later processes find it again, unless the name has been taken."""
    import tempfile

    try:
        folder = Path(tempfile.gettempdir(), f"autotune-home-{os.geteuid()}")
        with suppress(FileExistsError):
            folder.mkdir(0o700)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022:
            return folder
        return Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
    except OSError:  # nothing can be written at all, so every cache stays empty
        return Path(os.devnull)


def is_temporary(folder: Path) -> bool:
    return folder.parent.name.startswith(f"autotune-home-{os.geteuid()}")


def default_cache() -> Path:
    """One that exists is used even if it is read-only, as it is in a deployed image."""
    import platformdirs

    with suppress(RuntimeError):  # there is no home
        folder = platformdirs.user_cache_path("tilelang-autotune")
        if os.path.isdir(folder) or _can_write(folder):
            return folder
    return _stand_in() / "tilelang-autotune"


def let_tilelang_import() -> None:
    """Importing TileLang makes folders in the home, or fails. This gives it others, in child processes too."""
    home = Path(os.path.expanduser("~"))
    if not home.is_absolute() and "XDG_CACHE_HOME" not in os.environ:  # TVM would ask for the home
        os.environ["XDG_CACHE_HOME"] = str(_stand_in())
    usual = home / ".tilelang" / "cache"
    if "TILELANG_CACHE_DIR" not in os.environ and not _can_write(usual):
        roots = [_stand_in() / "tilelang", *filter(os.path.isdir, [usual])]  # it writes to the first, and reads all
        os.environ["TILELANG_CACHE_DIR"] = os.pathsep.join(map(str, roots))
