"""What identifies a plugin's text."""

import hashlib
import io
import tokenize
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from drbench_datasets.errors import DataError
from drbench_datasets.files import read_text

ENTRY_POINT_GROUP = "drbench.methods"
BY_VERSION = "version"
"""Stands in for the digest of a plugin that is identified by its `version` alone."""


def source_digest(text: str) -> str:
    """Of the text without comments and blank lines. A syntax tree would differ between versions of Python."""
    lines = text.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
    return hashlib.sha256("\n".join(line.rstrip() for line in lines if line.strip()).encode()).hexdigest()[:16]


def texts_by_digest(plugins: Iterable[Path]) -> dict[str, str]:
    """Of those that can be read."""
    texts = {}
    for path in plugins:
        with suppress(DataError, OSError, SyntaxError, tokenize.TokenError):
            text = read_text(path)
            texts[source_digest(text)] = text
    return texts
