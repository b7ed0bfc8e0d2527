"""`autotune ops`."""

from __future__ import annotations

import json
from collections.abc import Iterator

from ..definition import registry
from ..definition.op import Op
from ..definition.signature import REQUIRED
from ..manifest.schema import manifest_schema
from .common import import_all
from .options import OpsOptions


def list_ops(options: OpsOptions) -> str:
    import_all(options.imports)
    if options.as_schema:
        return json.dumps(manifest_schema(registry.all_ops()), indent=2)
    return "\n".join(line for op in registry.all_ops() for line in _describe(op))


def _describe(op: Op) -> Iterator[str]:
    arguments = (each.name + ("" if each.default is REQUIRED else f"={each.default!r}") for each in op.arguments)
    yield f"{op.name}({', '.join(arguments)})" + "".join(f", also {alias}" for alias in op.aliases)
    for template in op.templates:
        knobs = "; ".join(f"{knob}: {', '.join(map(str, values))}" for knob, values in template.fixed_knobs().items())
        yield f"  {template.device or 'any'} {template.name}  {knobs}"
