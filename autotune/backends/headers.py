"""The files that a build read, and whether they are still the same."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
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
    real_folder = cache(lambda folder: os.path.realpath(folder) + os.sep)
    own, others, roots = {}, {}, tuple(map(real_folder, toolchain))
    for spelling in paths:
        content = content_of(path := os.path.abspath(spelling)) or ""
        if real_folder(os.path.dirname(path)).startswith(roots):
            others[path] = content
            continue
        # The compiler spells a path as it found it, so `include/../common/a.h` keeps its folder.
        prefixes = (
            os.path.join(each, "") for folder in _searched(folders) for each in (folder, os.path.abspath(folder))
        )
        names = [spelling.removeprefix(prefix) for prefix in prefixes if spelling.startswith(prefix)]
        names += [name for folder in _searched(folders) if not (name := os.path.relpath(path, folder)).startswith("..")]
        name = next((name for name in names if _find(name, folders) == path), path)
        own[name] = "edited while it was read" if started < os.stat(path).st_mtime < started + 3600 else content
    return own, others


def compare(recorded: Contents, folders: Sequence[str] = ()) -> tuple[bool, bool]:
    """Whether any of the files has changed, and whether any is absent."""
    now = {name: content_of(_find(name, folders)) for name in recorded}
    return any(now[name] not in (None, content) for name, content in recorded.items()), None in now.values()


def hiding(toolchain: Iterable[str], folders: Sequence[str]) -> list[str]:
    """The files in these folders that are named like one of the toolchain's headers, and would be read in its place."""
    names = {os.path.join(*Path(path).parts[-depth:]) for path in toolchain for depth in (1, 2, 3, 4) if folders}
    return sorted(name for name in names if any(os.path.isfile(os.path.join(each, name)) for each in folders))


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
