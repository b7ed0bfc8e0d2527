"""A row's `also`: the rows of equal calls that it stands for too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..core.errors import suggest
from ..core.yamlvalues import Section, as_list
from ..definition.op import Op
from .keys import SINGULAR, own_keys

_INHERITED = ("dtypes", "devices", "tags")


def with_its_equals(op: Op, row: Section, known: Mapping[str, Op]) -> Iterator[tuple[Op, Section]]:
    """The row itself comes first. Its `calls` are those of them all."""
    if "also" not in row or "also" not in own_keys(op):
        yield op, row
        return
    yield op, row.with_values({key: value for key, value in row.items() if key != "also"})
    by_op = row["also"] or {}
    if not isinstance(by_op, dict) or not all(
        isinstance(each, Section) for rows in by_op.values() for each in as_list(rows)
    ):
        raise row.error("also", "also lists rows by op, as in `also: {linear: [{input_shape: [8, 512, 768], ...}]}`")
    for name, rows in by_op.items():
        if name not in known:
            raise row.error("also", f"unknown op {name!r}; {suggest(name, known)}")
        own = own_keys(known[name])
        for equal in as_list(rows):
            if nested := sorted(own & equal.keys() & {"also", "sweep"}):
                raise equal.error(nested[0], f"a row under also can have no {nested[0]}; make it a row of its own")
            wanted = (own & own_keys(op) & set(_INHERITED)) - {SINGULAR.get(key, key) for key in equal}
            inherited = {key: value for key, value in row.items() if SINGULAR.get(key, key) in wanted}
            yield known[name], equal.with_values({**inherited, **({"calls": 0} if "calls" in own else {}), **equal})
