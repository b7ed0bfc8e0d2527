"""The files that a build read, and whether they are still the same."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

Contents = Mapping[str, str]
"""The hash of each file, by its name."""

_SEARCH_FLAG = re.compile(r"(-I|-isystem|-iquote|-idirafter|--include-path|--system-include)=?(.*)")


def split_flags(flags: Iterable[str]) -> tuple[list[str], list[str]]:
    """The folders that the flags have searched for headers, and the other flags."""
    folders, others, words = [], [], iter(flags)
    for word in words:
        if match := _SEARCH_FLAG.fullmatch(word):
            folders.append(match[2] or next(words, ""))
        else:
            others.append(word)
    return folders, others


def listed_in(rule: Path) -> list[str]:
    """What a compiler's `-MD` wrote, less the target and the source itself."""
    files = os.fsdecode(rule.read_bytes()).replace("\\\n", " ").partition(": ")[2]
    return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", name) for name in re.findall(r"(?:\\ |\S)+", files)][1:]


def describe(
    paths: Iterable[str], folders: Sequence[str], toolchain: Sequence[str], started: float
) -> tuple[Contents, Contents]:
    """The kernel's own headers, and those in the `toolchain`'s folders.

    Its own are named from the folder in which they were found, so that a project can be moved.
    """
    own, others, roots = {}, {}, tuple(os.path.realpath(each) + os.sep for each in toolchain)
    for path in map(os.path.abspath, paths):
        content = content_of(path) or ""
        if os.path.realpath(path).startswith(roots):
            others[path] = content
            continue
        names = (os.path.relpath(path, folder) for folder in _searched(folders))
        name = next((name for name in names if not name.startswith("..") and _find(name, folders) == path), path)
        own[name] = "edited while it was read" if started < os.stat(path).st_mtime < started + 3600 else content
    return own, others


def compare(recorded: Contents, folders: Sequence[str] = ()) -> tuple[bool, bool]:
    """Whether any of the files has changed, and whether any is absent."""
    now = {name: content_of(_find(name, folders)) for name in recorded}
    return any(now[name] not in (None, content) for name, content in recorded.items()), None in now.values()


def _searched(folders: Sequence[str]) -> list[str]:
    inherited = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "CPLUS_INCLUDE_PATH"))
    return [*folders, *filter(None, inherited.split(os.pathsep))]


def _find(name: str, folders: Sequence[str]) -> str:
    if os.path.isabs(name):
        return name
    paths = (os.path.abspath(os.path.join(folder, name)) for folder in _searched(folders))
    return next(filter(os.path.isfile, paths), "")


def content_of(path: str) -> str | None:
    try:
        status = os.stat(path)
        return _hashed(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:
        return None


@lru_cache(maxsize=4096)
def _hashed(path: str, *stamps: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]


def of_folder(folder: Path, pattern: str) -> str:
    """One hash of the files below a folder, wherever that lies."""
    named = (f"{path.relative_to(folder)} {content_of(str(path))}" for path in sorted(folder.glob(pattern)))
    return hashlib.sha256("\n".join(named).encode()).hexdigest()[:24]
