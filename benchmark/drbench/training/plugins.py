"""A user's own methods, from `--plugin FILE` or from an installed package's entry points."""

import dataclasses
import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from drbench.backbones import BACKBONES, LATER_BACKBONES
from drbench.errors import InputError, Problems, unknown
from drbench.locations import expand_home
from drbench.plugin_text import ENTRY_POINT_GROUP as ENTRY_POINT_GROUP
from drbench.plugin_text import source_digest as source_digest
from drbench.settings import build, field_names, values_of
from drbench.spec import LATER_KEYS, SHARED_KEYS
from drbench_datasets.files import fold, read_text
from drbench_methods.registry import Registered, Source, defined_in, registry

RESERVED_NAMES = frozenset(
    {"mse", "corn", "poes", "gol", "ord2seq", "clipdr", "aordr", "stage-aware"}
    | {"dodr", "dodr-no-dir", "dodr-no-fc", "dodr-no-msd"}
)
"""The methods that suites and tables name. Plugins were once free to use any other name, so there the plugin wins."""


def all_methods(plugins: Iterable[Path] = ()) -> dict[str, Registered]:
    """The built-in, the installed and the given methods, by lower-case name."""
    known, problems = registry(), Problems()
    loaders: list[Callable[[], tuple[ModuleType, Source]]] = [
        *(partial(_import_entry_point, point) for point in entry_points(group=ENTRY_POINT_GROUP)),
        *(partial(_import_file, path) for path in dict.fromkeys(expand_home(path).resolve() for path in plugins)),
    ]
    for load in loaders:
        with problems.collect(), redirect_stdout(sys.stderr):  # a plugin's prints must not spoil --json
            module, source = load()
            try:
                found = defined_in(module, source)
            except TypeError as error:
                raise InputError(f"{source.path}: {error}.") from None
            if not found:
                raise InputError(f"{source.path} defines no method. Subclass drbench_methods.Method and set `name`.")
            for registered in found:
                if not _is_repeat(registered, known):
                    _check_declaration(registered, known)
                    known[fold(registered.preset.name)] = registered
    problems.raise_any()
    return known


def name_notes(methods: Iterable[Registered]) -> list[str]:
    """A sentence for each plugin that has the name of a built-in method."""
    built_in = registry()
    return [
        f"{each.preset.name} means the method in {each.source.path}, not the built-in one. To have both, rename yours."
        for each in methods
        if each.source and fold(each.preset.name) in built_in
    ]


def blame(registered: Registered, error: BaseException | None = None, part: str = "") -> str:
    """The file and line where `error` arose in a method, or else where the method or its `part` is defined."""
    if registered.source is None:
        return registered.preset.name
    path, own = registered.source.path, vars(registered.method)
    line = _line_in(path, error) if error else None
    if line is None:
        try:
            line = inspect.getsourcelines(own.get(part, registered.method))[1]
        except (OSError, TypeError):  # a class that no class statement made
            line = 1
    return f"{path}, line {line}: {registered.preset.name}"


def _import_file(path: Path) -> tuple[ModuleType, Source]:
    if not path.is_file():
        raise InputError(f"The plugin {path} is not a file. Correct the path in --plugin.")
    text = read_text(path)
    module = ModuleType(f"drbench_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and inspect look it up there
    try:
        exec(compile(text, path, "exec"), vars(module))  # the very text that is hashed, never a stale bytecode file
    except (Exception, SystemExit) as error:
        line = _line_in(path, error) or 1
        raise InputError(f"{path}, line {line}: the plugin does not import: {type(error).__name__}: {error}") from None
    return module, Source(path, text, source_digest(text))


def _import_entry_point(point: EntryPoint) -> tuple[ModuleType, Source]:
    try:
        loaded = point.load()
    except (Exception, SystemExit) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"{last.filename}, line {last.lineno}: the installed method {point.value} does not import: "
            f"{type(error).__name__}: {error}. Repair or uninstall its package."
        ) from None
    module = loaded if isinstance(loaded, ModuleType) else sys.modules[loaded.__module__]
    path = Path(inspect.getfile(module)).resolve()
    text = importlib.util.decode_source(path.read_bytes())
    return module, Source(path, text, source_digest(text), installed=True)


def _line_in(path: Path, error: BaseException) -> int | None:
    if isinstance(error, SyntaxError) and error.filename == str(path):
        return error.lineno
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return frames[-1].lineno if frames else None


def _is_repeat(registered: Registered, known: dict[str, Registered]) -> bool:
    """Several entry points may lead to one module."""
    return registered in known.values()


def _check_declaration(registered: Registered, known: dict[str, Registered]) -> None:
    name: Any = registered.preset.name
    if not isinstance(name, str) or not name or name != name.strip() or "," in name or not name.isprintable():
        raise InputError(f"{blame(registered)}: a name must be text, without commas or outer spaces.")
    of_plugins = (key for key, other in known.items() if other.source)
    if fold(name) in (*RESERVED_NAMES, *of_plugins, *BACKBONES.keys() - LATER_BACKBONES, "all"):
        raise InputError(f"{blame(registered)}: that name is taken. Choose another.")
    config = registered.method.Config
    try:
        if "__dataclass_fields__" not in vars(config):
            raise TypeError("it is no dataclass")
        if any(field.default is dataclasses.MISSING for field in dataclasses.fields(config)):
            raise TypeError("a field has no plain default")
        build(config, values_of(config()))
    except Exception as error:
        raise InputError(
            f"{blame(registered, error, 'Config')}: Config must be a @dataclass(frozen=True) whose fields are bool, "
            f"int, float or str, each with a default, but {error}."
        ) from None
    if taken := sorted(field_names(config).keys() & set(SHARED_KEYS) - set(LATER_KEYS)):
        raise InputError(
            f"{blame(registered, part='Config')}: {taken[0]} is a setting of the harness. Rename the field."
        )
    method, keys = registered.method, [*SHARED_KEYS, *field_names(config)]
    tables = [registered.preset.settings, method.pretrained, method.profiles]
    if isinstance(method.profiles, Mapping):
        tables += method.profiles.values()
    if not all(isinstance(table, Mapping) for table in tables):
        raise InputError(
            f"{blame(registered)}: a preset's settings, pretrained, profiles and each profile must be dicts."
        )
    if method.identified_by not in ("text", "version"):
        raise InputError(f'{blame(registered)}: identified_by must be "text" or "version".')
    for settings in (registered.preset.settings, *registered.method.profiles.values()):
        if strays := [key for key in settings if key not in keys]:
            raise InputError(f"{blame(registered)}: {unknown('setting of a preset or profile', strays[0], keys)}")
