"""A user's own methods, from `--plugin FILE` or from an installed package's entry points."""

import dataclasses
import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType

from drbench.core.backbones import BACKBONES
from drbench.core.catalogue import METHODS
from drbench.core.settings import build, field_names, values_of
from drbench.core.sources import ENTRY_POINT_GROUP, code_digest, helper_files, portable_digest, source_of
from drbench.core.spec import SHARED_KEYS, WEIGHTS
from drbench.core.system import expand_home
from drbench.errors import InputError, Problems, unknown
from drbench_datasets.files import fold, read_text
from drbench_methods.registry import Registered, Source, defined_in, registry

_folders: list[str] = []
"""The plugins' folders that were added to the import path."""
_helper_modules: list[str] = []
"""The modules that the last plugin imported from its local files."""


def all_methods(plugins: Iterable[Path] = ()) -> dict[str, Registered]:
    """The built-in, the installed and the given methods, by lower-case name. A plugin hides a built-in namesake."""
    known, problems = registry(), Problems()
    files = dict.fromkeys(expand_home(path).resolve() for path in plugins)
    for origin in (*entry_points(group=ENTRY_POINT_GROUP), *files):
        with problems.collect(), redirect_stdout(sys.stderr):  # a plugin's prints must not spoil --json
            module, source = _import_file(origin) if isinstance(origin, Path) else _import_entry_point(origin)
            try:
                found = defined_in(module, source)
            except TypeError as error:
                raise InputError(f"{source.path}: {error}.") from None
            if not found:
                raise InputError(f"{source.path} defines no method. Subclass drbench_methods.Method and set `name`.")
            for registered in found:
                if registered not in known.values():  # several entry points may lead to one module
                    _check_declaration(registered, known)
                    known[fold(registered.preset.name)] = registered
    problems.raise_any()
    return known


def name_notes(methods: Iterable[Registered]) -> Iterator[str]:
    """A sentence for each name or setting of a plugin that hides one of drbench's."""
    for each in methods:
        name, shared = each.preset.name, [key for key in field_names(each.method.Config) if key in SHARED_KEYS]
        if each.source and fold(name) in METHODS:
            yield f"{name} means the method in {each.source.path}, not the built-in one. To have both, rename yours."
        if fold(name) in BACKBONES:
            yield f"{name} is also the name of a backbone, and --set {name}.KEY reaches only the method."
        for key in shared:
            yield (
                f"{name} has its own setting {key}, so --set {key} means that one, and the shared one is neither set "
                f"nor tuned for it. Other methods get the shared one by name, as in --set mse.{key}=VALUE."
            )


def place_of(registered: Registered, error: BaseException | None = None, part: str = "") -> str:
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
        with _fresh_helpers(path) as helpers:
            exec(compile(text, path, "exec"), vars(module))  # the very text that is hashed, never stale bytecode
        digest, portable = code_digest(text, helpers), portable_digest(path)
    except (Exception, SystemExit) as error:
        line = _line_in(path, error) or 1
        raise InputError(f"{path}, line {line}: the plugin does not import: {type(error).__name__}: {error}") from None
    return module, Source(path, text, digest, tuple(helpers), portable_digest=portable)


@contextmanager
def _fresh_helpers(plugin: Path) -> Iterator[list[Path]]:
    """Let a plugin import the files beside it, as they are now. Afterwards the list holds its helpers."""
    while _helper_modules:  # they may have been edited since, or be another plugin's of the same name
        sys.modules.pop(_helper_modules.pop(), None)
    usual = [each for each in sys.path if each not in _folders]
    _folders[:] = [each for each in dict.fromkeys([str(plugin.parent), *_folders]) if each not in usual]
    sys.path[:] = usual + _folders  # last, so that no file there shadows a library
    importlib.invalidate_caches()
    helpers, imported, setting = list[Path](), set(sys.modules), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # bytecode would outlive an edit that keeps the size within the same second
    try:
        yield helpers
    finally:
        sys.dont_write_bytecode = setting
    new = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in sys.modules.keys() - imported}
    files = {name: Path(file).resolve() for name, file in new.items() if file}
    # The plugin may have put a folder on the import path only while it imported from there.
    roots = {root for name, file in files.items() for root in file.parents if _holds_module(root, name, file)}
    helpers += helper_files(plugin, [*sorted(roots - {Path(each).resolve() for each in sys.path}), *sys.path])
    _helper_modules.extend(name for name, file in files.items() if file in helpers)


def _holds_module(folder: Path, name: str, file: Path) -> bool:
    return folder.joinpath(*name.split(".")) in (file.with_suffix(""), file.parent)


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
    top = sys.modules[module.__name__.partition(".")[0]]
    package = next((Path(each).resolve() for each in getattr(top, "__path__", ())), None)
    helpers = helper_files(path, [*sys.path, (package or path).parent], package)
    return module, Source(path, source_of(path), code_digest(source_of(path), helpers), tuple(helpers), installed=True)


def _line_in(path: Path, error: BaseException) -> int | None:
    if isinstance(error, SyntaxError) and error.filename == str(path):
        return error.lineno
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return frames[-1].lineno if frames else None


def _check_declaration(registered: Registered, known: dict[str, Registered]) -> None:
    def refusal(cause: object, error: Exception | None = None, part: str = "") -> InputError:
        return InputError(f"{place_of(registered, error, part)}: {cause}")

    name, method, config = registered.preset.name, registered.method, registered.method.Config
    if not isinstance(name, str) or not name or name != name.strip() or "," in name or not name.isprintable():
        raise refusal("a name must be text, without commas or outer spaces.")
    if fold(name) == "all" or (fold(name) in known and known[fold(name)].source):
        raise refusal("that name is taken. Choose another.")
    try:
        if "__dataclass_fields__" not in vars(config):
            raise TypeError("it is no dataclass")
        if any(field.default is dataclasses.MISSING for field in dataclasses.fields(config)):
            raise TypeError("a field has no plain default")
        build(config, values_of(config()))
    except Exception as error:
        rule = "Config must be a @dataclass(frozen=True) whose fields are bool, int, float or str, each with a default"
        raise refusal(f"{rule}, but {error}.", error, "Config") from None
    if WEIGHTS in field_names(config):
        raise refusal(f"{WEIGHTS} names the backbone's file. Rename the field.", part="Config")
    profiles = method.profiles.values() if isinstance(method.profiles, Mapping) else [method.profiles]
    tables, keys = [registered.preset.settings, *profiles], [*SHARED_KEYS, *field_names(config)]
    if not all(isinstance(table, Mapping) for table in (*tables, method.pretrained)):
        raise refusal("a preset's settings, pretrained, profiles and each profile must be dicts.")
    if method.identified_by not in ("text", "version"):
        raise refusal('identified_by must be "text" or "version".')
    if strays := [key for table in tables for key in table if key not in keys]:
        raise refusal(unknown("setting of a preset or profile", strays[0], keys))
