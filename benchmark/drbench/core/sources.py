"""The digest of a plugin's code: of its file, and of the local files that it imports. Nothing here runs that code."""

import ast
import hashlib
import importlib.util
import io
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from drbench.core.spec import RunSpec
from drbench_datasets.files import digest_of

ENTRY_POINT_GROUP = "drbench.methods"
BY_VERSION = "version"
"""Stands in for the digest of a plugin that is identified by its `version` alone."""
_UNREADABLE = (OSError, SyntaxError, ValueError, tokenize.TokenError)
_OWN_PACKAGES = ("drbench", "drbench_datasets", "drbench_methods")


def source_digest(text: str) -> str:
    """The digest of a text without comments and blank lines. A syntax tree would vary with Python's version."""
    lines = text.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
    return hashlib.sha256("\n".join(line.rstrip() for line in lines if line.strip()).encode()).hexdigest()[:16]


def source_of(file: Path) -> str:
    return importlib.util.decode_source(file.read_bytes())


def code_digest(text: str, helpers: Iterable[Path]) -> str:
    """The digest of a plugin's text together with its helpers'. Without helpers, it is that of the text."""
    digests = [source_digest(each) for each in (text, *map(source_of, helpers))]
    return digest_of(digests)[:16] if len(digests) > 1 else digests[0]


def name_digest(plugin: Path) -> str:
    return digest_of(plugin.resolve().name)[:8]


def portable_digest(plugin: Path) -> str:
    """The digest of a plugin with the helpers in its own folder, which anyone who has that folder can compute."""
    return code_digest(source_of(plugin), helper_files(plugin.resolve(), [plugin.resolve().parent]))


def runs_of_todays_code(plugin: Path, specs: Iterable[RunSpec], helpers: Mapping[str, Sequence[Path]]) -> list[RunSpec]:
    """Those of the runs that have the plugin's code as it is now.

    `helpers` are those that runs recorded, by their digest, since a plugin may extend the import path in ways that only
    running shows. Where they are not at hand, as after unpacking, only the plugin's own folder is compared.
    """
    try:
        text, portable = source_of(plugin), portable_digest(plugin)
        at_hand = {key: files for key, files in helpers.items() if key != BY_VERSION and all(map(Path.is_file, files))}
        digests = {portable, *(code_digest(text, files) for files in ((), *at_hand.values()))}
    except _UNREADABLE:
        return []
    return [
        spec
        for spec in specs
        if spec.plugin_digest in digests
        or (spec.plugin_digest not in at_hand and spec.description.portable_digest == portable)
    ]


def helper_files(plugin: Path, search: Iterable[str | Path], package: Path | None = None) -> list[Path]:
    """The local files that a plugin's `import` statements reach in these folders, directly or through one another.

    A file is local unless it belongs to Python, to drbench, or to an installed package other than the plugin's own.
    """
    importlib.invalidate_caches()
    files, folders = [plugin], [*map(str, search)]
    for file in files:  # it grows meanwhile
        for node in ast.walk(ast.parse(file.read_bytes(), file)):
            found = dict.fromkeys(each for each in _imported_files(node, file, folders) if each not in files)
            files += [each for each in found if (package and each.is_relative_to(package)) or _is_local(each)]
    return files[1:]


def _imported_files(node: ast.AST, file: Path, search: list[str]) -> Iterator[Path]:
    names = []
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]  # each may be a module
        search = [str(folder) for folder in file.parents[node.level - 1 : node.level]] if node.level else search
    for parts in (name.split(".") for name in names if name.partition(".")[0] not in _OWN_PACKAGES):
        folders = search
        for part in parts:
            if not (found := PathFinder.find_spec(part, folders)):
                break
            if found.origin and found.origin.endswith(".py"):
                yield Path(found.origin).resolve()
            folders = list(found.submodule_search_locations or ())


def _is_local(file: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return not (is_installed or file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()))
