"""Keeps the password of a storage URL out of everything that is shown or logged."""

from __future__ import annotations

import re
from urllib.parse import unquote, unquote_plus

_PASSWORD = re.compile(r"(://[^:/\s]*:)(\S+)(?=@)|([?&;]\w*(?:password|passwd|pwd)=)([^&;\s]+)", re.IGNORECASE)


def masked(text: str, url: str = "") -> str:
    """Hides the passwords of the URLs in a text, and that of `url` wherever it appears, escaped or not."""
    for match in _PASSWORD.finditer(url):
        written = match[2] or match[4]
        for password in (written, unquote(written), unquote_plus(written)):
            text = text.replace(password, "***")
    return _PASSWORD.sub(lambda match: f"{match[1] or match[3]}***", text)
