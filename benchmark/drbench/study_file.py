"""Reads a study from its TOML file."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from drbench.errors import InputError, Problems, unknown
from drbench.selection import Rule
from drbench.settings import Value, joined
from drbench.spec import WEIGHTS
from drbench.study import Study
from drbench_datasets.files import fold, read_text

_LISTS = ("methods", "datasets", "backbone", "seeds", "devices")
_SINGLES: dict[str, type] = {"suite": str, "profile": str, "protocol": str, "tune": int, "jobs_per_device": int}
_SINGLES |= {"compile": str, "deterministic": bool, "no_weights": bool, "data": str, "results": str}
_KINDS = {str: "text in quotes", int: "a whole number", bool: "true or false", float: "a number"}


def read_study(path: Path) -> Study:
    """Raises `InputError` with all that is wrong in it."""
    if not path.is_file():
        raise InputError(f"The study {path} is not a file. Correct the path in --study.")
    try:
        stored = {key.replace("-", "_"): value for key, value in tomllib.loads(read_text(path)).items()}
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and a backslash 'single' ones."
        ) from None
    problems, folder, plugins, assignments = Problems(), path.absolute().parent, [], []
    flags: dict[str, Any] = {}
    report: dict[str, Any] = {}
    titles: dict[str, str] = {}
    for key, value in stored.items():
        with problems.collect():
            if key in _LISTS:
                flags[key] = joined(_values(key, value))
            elif key in _SINGLES:
                flags[key] = _single(key, value, _SINGLES[key])
            elif key in ("plugins", "plugin"):
                plugins += [_path(folder, _single(key, each, str)) for each in _values(key, value)]
            elif key == "set":
                assignments = [_assignment(*pair, folder) for pair in _flattened(_table(key, value))]
            elif key == "report":
                report, titles = _report(_table(key, value))
            else:
                raise unknown("key", key, [*_LISTS, *_SINGLES, "plugins", "set", "report"])
    with problems.collect():
        flags |= {key: _path(folder, flags[key]) for key in ("data", "results") if key in flags}
    study = Study(path, flags, assignments, plugins, report, titles)
    with problems.collect():
        if not 1 <= flags.get("jobs_per_device", 1) <= 256:
            raise InputError("jobs_per_device must be from 1 to 256.")
        if study.seeds and study.methods and (strays := [name for name in titles if name not in study.methods]):
            raise unknown("method among the titles", strays[0], study.methods)
    try:
        problems.raise_any()
    except InputError as error:
        raise InputError(*(f"{path}: {problem}" for problem in error.problems)) from None
    return study


def _path(folder: Path, text: str) -> Path:
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:
        raise InputError(f"{text} begins with the home of a user that this machine lacks. Correct the path.") from None


def _single(key: str, value: Any, kind: type) -> Any:
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise InputError(f"{key} must be {_KINDS[kind]}, not {value!r}.")
    return value


def _values(key: str, value: Any) -> list[Value]:
    values = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(each, bool | int | float | str) for each in values):
        raise InputError(f"{key} must be a value, or a list of one or more, not {value!r}.")
    return values


def _table(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{key} must be a table, such as [{key}] with a line for each entry, not {value!r}.")
    return value


def _flattened(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads `dodr.k = 15` without quotes as a table in a table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", each) for inner, each in _flattened(value))
        else:
            yield key, value


def _assignment(key: str, value: Any, folder: Path) -> str:
    if key in (*_LISTS, *_SINGLES, "plugins"):
        raise InputError(f"{key} stands below [set], where it would be a setting. Move it to the top of the file.")
    values = _values(key, value)
    if key.endswith(WEIGHTS):  # a name on the hub stays as it is
        values = [str(folder / str(each)) if (folder / str(each)).exists() else each for each in values]
    return f"{key}={joined(values)}"


def _report(table: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    kinds = {"baseline": str, "margin": float, "select": str, "specificity": int}
    if strays := table.keys() - {*kinds, "titles"}:
        raise unknown("key of [report]", min(strays), [*kinds, "titles"])
    report = {key: _single(key, table[key], kind) for key, kind in kinds.items() if key in table}
    if report.get("select", Rule.PAPER) not in list(Rule):
        raise unknown("rule in select", report["select"], Rule)
    titles = _flattened(_table("titles", table.get("titles", {})))
    return report, {fold(name): " ".join(_single(name, title, str).split()) for name, title in titles}
