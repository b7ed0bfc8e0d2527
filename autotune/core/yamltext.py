"""A YAML file's text, and the parser's complaints about it as messages with a fix."""

from __future__ import annotations

import json
import re
from pathlib import Path

import yaml
from yaml.reader import Reader, ReaderError

from .errors import ManifestError

MOST_BYTES = 8 << 20
_ESCAPED_PAIR = re.compile(r"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_FIXES = {
    "expected ',' or": "add the missing comma or bracket, and quote text that holds any of ,:[]{}",
    "mapping values are not allowed": "check the indentation, and quote text that holds ': '",
    "expected ':'": "write `key: value`, with a space after the colon",
    "cannot start any token": "quote text that starts with @, ` or %, and delete Markdown's fences",
    "end of stream": "close the quote",
    "escape": "use single quotes around a backslash",
}


class LimitError(ManifestError):
    """The input is too large to be read any further."""


class _Decoder(Reader):
    """PyYAML's decoding: UTF-8, or UTF-16 with a BOM."""

    def check_printable(self, data: str) -> None:
        """Left to `read_text`, which can name the line."""


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise LimitError(f"{path}:1: the file is over the limit of {MOST_BYTES >> 20} MiB; split it, or use sweep")
        text = _Decoder(content).buffer[:-1]  # the buffer ends in a NUL
    except OSError as error:
        raise ManifestError(f"{path}: cannot be read: {error.strerror}") from None
    except ReaderError as error:
        line = _line_after(content[: error.position].decode(error.encoding))
        cause = f"not text in {error.encoding.upper()} ({error.reason}, 0x{error.character:02X})"
        raise ManifestError(f"{path}:{line}: {cause}; save the file as UTF-8") from None
    text = text.replace("\ufeff", "").rstrip("\x1a")  # joining files leaves these
    if found := Reader.NON_PRINTABLE.search(text):
        cause = f"the control character U+{ord(found[0]):04X} is not text; delete it, or save the file as UTF-8"
        raise ManifestError(f"{path}:{_line_after(text[: found.start()])}: {cause}")
    # Web pages indent with these. YAML takes them for text, so the line would silently belong to another level.
    if "\xa0" in text:
        text = re.sub(r"(?<![^-:,\r\n]) *\xa0[ \xa0]*", lambda run: " " * len(run[0]), text)
    # Valid input that PyYAML refuses: a tab on a blank line, and in JSON tabs and escaped surrogate pairs.
    if "\t" in text:
        text = re.sub(r"(?<![^\r\n])[ \t]+(?![^#\r\n])", "", text)
    if re.match(r"\s*[{\[]", text):
        text = _ESCAPED_PAIR.sub(_joined, text.replace("\t", " "))
    return text


def _line_after(start: str) -> int:
    return len(re.findall(r"\r\n?|\n", start)) + 1


def _joined(escape: re.Match[str]) -> str:
    return escape[0] if escape[0] == "\\\\" else json.loads(f'"{escape[0]}"')


def syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> ManifestError:
    mark, cause = error.problem_mark or error.context_mark, str(error.problem)
    fix = next((fix for sign, fix in _FIXES.items() if sign in cause), "check the brackets and the indentation")
    if mark and f"{text}\n\n".splitlines()[mark.line].startswith("\t", mark.column):
        cause, fix = "a tab", "use spaces"
    elif mark and error.context_mark and error.context and error.context_mark.line != mark.line:
        cause += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return ManifestError(f"{path}:{mark.line + 1 if mark else 1}: broken YAML: {cause}; {fix}")
