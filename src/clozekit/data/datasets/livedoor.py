"""The Livedoor news corpus (LDCC)."""

import re

from clozekit.data.rows import Row

_HEADER = re.compile(r"\s*https?://news\.livedoor\.com/\S*\s*\n\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*(?:\n.*)?\n*")


def remove_article_header(row: Row, source_name: str) -> list[Row] | None:
    """Remove the URL, timestamp and title that start an article. Published scores are computed without them."""
    location, values = row
    header = _HEADER.match(values.get("text", ""))
    return [(location, {**values, "text": values["text"][header.end() :]})] if header else None
