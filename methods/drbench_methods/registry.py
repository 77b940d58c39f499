"""Finds every method: each module of this package registers the methods that it defines."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import drbench_methods
from drbench_methods.base import Method, Preset


@dataclass(frozen=True)
class Source:
    """The file of a method from outside this package."""

    path: Path
    text: str
    digest: str
    """Of its text and of its helpers'."""
    helpers: tuple[Path, ...] = ()
    """The local files that it imports."""
    installed: bool = False
    portable_digest: str = ""
    """Of its text and of those helpers that are in its own folder."""


@dataclass(frozen=True)
class Registered:
    """A name that `--methods` takes: a method as it stands, or one of its presets."""

    method: type[Method]
    preset: Preset
    source: Source | None = None

    @property
    def version(self) -> str:
        """Changes whenever results would."""
        if self.source is None:
            return str(self.method.version)
        return f"{self.method.version}+{'version' if self.method.identified_by == 'version' else self.source.digest}"


def registry() -> dict[str, Registered]:
    found = {}
    for module in pkgutil.iter_modules(drbench_methods.__path__, "drbench_methods."):
        for registered in defined_in(importlib.import_module(module.name)):
            found[registered.preset.name] = registered
    return dict(sorted(found.items()))


def defined_in(module: ModuleType, source: Source | None = None) -> list[Registered]:
    found = []
    for _, method in inspect.getmembers(module, inspect.isclass):
        own = vars(method)  # a subclass inherits no name, title or preset
        if issubclass(method, Method) and "name" in own and f"{method.__module__}.".startswith(f"{module.__name__}."):
            summary = inspect.cleandoc(method.__doc__ or "").partition("\n")[0]
            plain = Preset(method.name, own.get("title", method.name), summary)
            declared = own.get("presets", ())
            presets = tuple(declared) if isinstance(declared, Iterable) else (declared,)
            if not all(isinstance(each, Preset) for each in presets):
                raise TypeError(
                    f'the presets of {method.name} must be a tuple, such as (Preset("name", "Title", "", {{"k": 5}}),)'
                )
            found += [Registered(method, preset, source) for preset in (plain, *presets)]
    return found
