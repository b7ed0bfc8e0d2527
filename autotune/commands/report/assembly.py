"""Puts the content, the styles and the scripts into one file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from string import Template

from .charts import page_file, plotting_library, specifications
from .content import describe_section
from .records import Section

_SCRIPTS = ("drawing.js", "choices.js", "address.js", "winner.js", "workload.js", "list.js", "ceilings.js", "main.js")


def render(sections: Sequence[Section]) -> str:
    content = {"devices": [describe_section(section) for section in sections], "charts": specifications()}
    return Template(page_file("index.html")).substitute(
        style=page_file("style.css"),
        # Users' text is only ever here, and with no "<" it cannot end its element.
        content=json.dumps(content, separators=(",", ":")).replace("<", "\\u003c"),
        library=plotting_library().javascript_bundle(),
        script="\n".join(map(page_file, _SCRIPTS)),
    )
