"""Settings are fields of frozen dataclasses. This module names, parses and compares them."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from drbench_datasets.files import digest_of

Value = bool | int | float | str
Settings = TypeVar("Settings")

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}

_hints = cache(get_type_hints)  # a large grid asks a million times


def field_names(settings: Any) -> dict[str, str]:
    """Field names by the key that users type: `lambda_` is `lambda`."""
    return _field_names(settings if isinstance(settings, type) else type(settings))


@cache
def _field_names(kind: type) -> dict[str, str]:
    return {field.name.rstrip("_"): field.name for field in dataclasses.fields(kind)}


def values_of(settings: Any) -> dict[str, Value]:
    return {key: getattr(settings, name) for key, name in field_names(settings).items()}


def differences(values: Mapping[str, Value], base: Mapping[str, Value]) -> dict[str, Value]:
    return {key: value for key, value in values.items() if value != base.get(key)}


def changed_values(settings: Any) -> dict[str, Value]:
    """Only these identify a run, so that a setting added later leaves old ids alone."""
    return differences(values_of(settings), values_of(type(settings)()))


def build(kind: type[Settings], values: Mapping[str, Value]) -> Settings:
    """An instance from those of `values` that it has a field for. Raises `ValueError` for a value that does not fit."""
    return kind(**_parsed(kind, values))


def changed(settings: Settings, values: Mapping[str, Value]) -> Settings:
    """Like `build`, with the other values taken from `settings`."""
    return dataclasses.replace(settings, **_parsed(type(settings), values)) if values else settings  # type: ignore[type-var]


def _parsed(kind: type, values: Mapping[str, Value]) -> dict[str, Value]:
    return {name: parse_value(kind, key, values[key]) for key, name in field_names(kind).items() if key in values}


def show(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def describe(values: Mapping[str, Value]) -> str:
    return ", ".join(f"{key}={show(value)}" for key, value in sorted(values.items()))


def parse_value(kind: type, key: str, given: object) -> Value:
    text, hint = str(given), _hints(kind)[field_names(kind)[key]]
    options = (hint,) if get_origin(hint) in (None, Literal) else get_args(hint)
    expected = []
    for option in options:
        if get_origin(option) is Literal:
            words = {str(word).casefold(): word for word in get_args(option)}
            if text.casefold() in words:
                return words[text.casefold()]
            expected += list(words)
        elif (value := _convert(text, option)) is not None:
            return value
        elif option in _KINDS:
            expected.append(_KINDS[option])
    raise ValueError(f"{key} must be {' or '.join(expected) or 'declared as bool, int, float or str'}, not '{text}'")


def _convert(text: str, kind: type) -> Value | None:
    if kind is str:
        return text
    if kind is bool:
        return _TRUTH.get(text.casefold())
    try:
        number = float(text) + 0.0  # adding zero turns -0.0 into 0.0
    except ValueError:
        return None
    if kind is int and number.is_integer():
        return int(number)
    return number if kind is float and math.isfinite(number) else None


def split_list(text: str) -> tuple[str, ...]:
    """The distinct items of a comma-separated list."""
    return tuple(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def joined(values: object) -> str:
    """A value, or a list of them, as a flag takes it."""
    return ",".join(map(str, values)) if isinstance(values, Iterable) and not isinstance(values, str) else str(values)


def means(text: str, value: Value) -> bool:
    """Whether a user who typed `text` asked for `value`."""
    return text.casefold() == value.casefold() if isinstance(value, str) else _convert(text, type(value)) == value


def public_value(value: Value) -> Value:
    """A value that may be a path is replaced by its digest."""
    return f"path-{digest_of(value)[:8]}" if isinstance(value, str) and re.search(r"[/\\]", value) else value
