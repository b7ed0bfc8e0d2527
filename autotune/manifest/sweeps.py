"""A row's `sweep`: how many rows it stands for, and which. Counting must not need PyTorch."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

from ..core.errors import suggest
from ..core.yamlvalues import Bare, Mistakes, Section, as_list, as_words, shown

# Each value of these is a workload of its own, swept or not.
_CROSSED = ("dtypes", "dtype", "devices", "device", "dtype_cases")
SIZES = ("_shape", "_strides")


def count(row: Section, most: int) -> int:
    """The workloads that a row lists, before its op has a say. It stops counting above `most`."""
    total = _passes(row["direction"]) if "direction" in row else 1
    for key in _CROSSED:
        if key in row:
            total *= len(as_words(row[key])) or 1
    if isinstance(also := row.get("also"), Section):
        total *= 1 + sum(len(as_list(rows)) for rows in also.values())
    sweep = row.get("sweep")
    for key in sweep if isinstance(sweep, Section) else ():
        values = _values(row["sweep"], key)
        if key in _CROSSED:
            values = [word for value in values for word in as_words(value)]
        total = min(total * ((sum(map(_passes, values)) if key == "direction" else len(values)) or 1), most + 1)
    return total


def _passes(direction: Any) -> int:
    return 2 if isinstance(direction, str) and direction.lower() == "both" else 1


def _values(sweep: Section, key: str) -> list[Any]:
    """`(8, 64)` is one shape, but two values of anything else."""
    if key.endswith((*SIZES, "label")):
        return as_list(sweep[key])
    return [each for value in as_words(sweep[key]) for each in _sizes_within(value) or [value]]


def ranges_in(row: Section) -> int:
    """For how many ranges of sizes its sweep stands; 0 if that has no `least..greatest`."""
    sweep = row.get("sweep")
    swept = [key for key in sweep if not key.endswith((*SIZES, "label"))] if isinstance(sweep, Section) else []
    counts = [len(_values(row["sweep"], key)) for key in swept if any(map(_ends, as_words(row["sweep"][key])))]
    return math.prod(counts) if counts else 0


def _ends(value: Any) -> tuple[int, int] | None:
    found = isinstance(value, Bare) and re.fullmatch(r"(\d{1,18}) *\.\. *(\d{1,18})", value)
    return (int(found[1]), int(found[2])) if found else None


def _sizes_within(value: Any) -> list[Bare]:
    """`100..600` stands for the greatest size of each range that it meets: 128, 256, 512 and 600."""
    least, greatest = _ends(value) or (1, 0)
    powers = (1 << exponent for exponent in range(greatest.bit_length()))
    return [Bare(size) for size in sorted({*powers, greatest}) if least <= size <= greatest]


def split_sizes(value: Any) -> list[Any]:
    """The parts of `[8, 64]`, `(8, 64)`, `torch.Size([8, 64])`, `8x64` or a lone `8`."""
    if not isinstance(value, str):
        return as_list(value)
    text = value.strip().removeprefix("torch.Size").strip("()[] ")
    parts = text.removesuffix(",").split(",") if "," in text else re.split("[xX\u00d7]", text)
    return [Bare(part.strip()) for part in parts] if text else []


def expand(row: Section, arguments: Collection[str]) -> Iterator[tuple[Section, dict[str, Any]]]:
    """Each row of the cross product, and the values that were chosen for it."""
    sweep = row.get("sweep")
    if "sweep" not in row or ("sweep" in arguments and not isinstance(sweep, Section)):
        yield row, {}
        return
    rest = row.with_values({key: value for key, value in row.items() if key != "sweep"})
    if sweep is None:
        yield rest, {}
        return
    _check(row, sweep)
    lines = {**row.lines, **sweep.lines}
    for values in itertools.product(*(_values(sweep, key) for key in sweep)):
        chosen = dict(zip(sweep, values, strict=True))
        single = row.with_values({**rest, **chosen})
        single.lines = lines
        for name in _substitute(single, chosen):
            if name not in arguments:
                del single[name]
        yield single, chosen


def _check(row: Section, sweep: Any) -> None:
    if not isinstance(sweep, Section):
        raise row.error("sweep", f"sweep must map keys to lists, as in `sweep: {{N: [1, 5]}}`; not {shown(sweep)}")
    mistakes = Mistakes()
    for key in sweep:
        if key == "sweep" or isinstance(sweep[key], Section):
            mistakes.add(sweep.error(key, f"sweeps do not nest; give {key} a list of values"))
        elif not _values(sweep, key):
            mistakes.add(sweep.error(key, f"the sweep of {key} has no values; list some, or remove it"))
        elif backwards := next(filter(_ends, _values(sweep, key)), None):
            mistakes.add(sweep.error(key, f"the range {backwards} has no sizes; write the least first"))
        elif row.get(key) is not None and key not in row.inherited:
            mistakes.add(sweep.error(key, f"{key} is both swept and set on line {row.lines[key]}; remove one"))
    mistakes.raise_any()


def _substitute(row: Section, chosen: dict[str, Any]) -> set[str]:
    """Puts swept dimensions into the row's shapes, and gives the names of those that were used."""
    used = set()
    for key, value in row.items():
        if not key.endswith(SIZES) or value is None or value == "None":
            continue
        sizes: list[Any] = []
        for part in as_list(value) if isinstance(value, str) and value in chosen else split_sizes(value):
            if isinstance(part, str) and part in chosen and chosen[part] is not None:
                used.add(part)
                sizes += split_sizes(chosen[part])
            elif isinstance(part, str) and part.isidentifier():
                raise row.error(key, f"{key} names {part!r}, which sweep gives no size; {suggest(part, chosen)}")
            else:
                sizes.append(part)
        row[key] = sizes
    return used
