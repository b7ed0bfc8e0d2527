"""From a file's bytes to text that a YAML parser accepts, and from the parser's complaints to messages."""

from __future__ import annotations

import json
import re
from itertools import islice
from pathlib import Path

import yaml

from .errors import ManifestError

MOST_BYTES = 8 << 20
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")
_ESCAPED_PAIR = re.compile(r"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_TAB_INDENT = re.compile(r"^ *(- *)?\t[ \t]*[^\s#]", re.MULTILINE)
_FIXES = {
    "expected ',' or": "add the missing comma or bracket, and quote text that holds any of ,:[]{}",
    "mapping values are not allowed": "check the indentation, and quote text that holds ': '",
    "expected key": "check the indentation",
    "expected <block end>": "check the indentation",
    "expected '-'": "check the indentation",
    "expected ':'": "write `key: value`, with a space after the colon",
    "cannot start any token": "quote text that starts with @, ` or %",
    "end of stream": "close the quote",
    "escape": "use single quotes around a backslash",
}


class LimitError(ManifestError):
    """The input is too large to be read any further."""


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ManifestError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise LimitError(f"{path}:1: the file is over the limit of {MOST_BYTES >> 20} MiB; split it, or use sweep")
    encoding = json.detect_encoding(content)  # JSON's rule is YAML's: a BOM, or else where the zero bytes are
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ManifestError(f"{path}:{line}: not text in UTF-8 or UTF-16; save the file as UTF-8") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")
    if found := _CONTROL.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ManifestError(f"{path}:{line}: the control character U+{ord(found[0]):04X} is not text; delete it")
    # Text pasted from a web page is indented with no-break spaces, and editors leave tabs on blank lines.
    if "\xa0" in text:
        text = re.sub(r"(?:^|(?<=[-:,])) *\xa0[ \xa0]*", lambda run: " " * len(run[0]), text, flags=re.MULTILINE)
    if "\t" in text:
        text = re.sub(r"^[ \t]+(?=#|$)", "", text, flags=re.MULTILINE)
    if found := re.match(r"\s*(```|//|/\*)", text):
        line = text.count("\n", 0, found.end()) + 1
        what = "Markdown's fence" if found[1] == "```" else "no comment in YAML or JSON"
        raise ManifestError(f"{path}:{line}: {found[1]} is {what}; delete such lines, or start them with #")
    if re.match(r"\s*[{\[]", text):  # JSON may hold two things that YAML may not
        text = _ESCAPED_PAIR.sub(_joined, text.replace("\t", " "))
    return text


def _joined(escape: re.Match[str]) -> str:
    return escape[0] if escape[0] == "\\\\" else json.loads(f'"{escape[0]}"')


def syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> ManifestError:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    tabs = [text.count("\n", 0, found.start()) + 1 for found in islice(_TAB_INDENT.finditer(text), 20)]
    messages = [f"{path}:{each}: broken YAML: indented with a tab; use spaces" for each in tabs]
    if line not in tabs:
        cause = str(error.problem)
        fix = next((fix for sign, fix in _FIXES.items() if sign in cause), "check the brackets and the indentation")
        if "\\t" in cause:
            cause, fix = "a tab", "use spaces"
        elif error.context_mark and error.context and error.context_mark.line + 1 != line:
            cause += f" ({error.context} that starts on line {error.context_mark.line + 1})"
        messages.append(f"{path}:{line}: broken YAML: {cause}; {fix}")
    return ManifestError("\n".join(messages))
