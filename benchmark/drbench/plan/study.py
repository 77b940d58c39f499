"""A study says which runs are wanted, where and how they train, and how they are reported.

Flags, the keywords of `drbench.api` and a TOML file are three ways to fill it, and `read_study` validates all three.
A field is a flag of the same name: to add one, add it here and declare it in its command.
"""

import json
import os
import re
import reprlib
import shlex
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_type_hints

from drbench.core.backbones import FEATURES_PREFIX
from drbench.core.decoders import Decode
from drbench.core.fits import Reading, Rule
from drbench.core.settings import joined, split_list
from drbench.core.spec import MAX_TRIALS, WEIGHTS
from drbench.core.system import RESULTS, expand_home
from drbench.errors import InputError, Problems, unknown
from drbench_datasets.files import fold, read_text

MAX_RUNS = 100_000
DEFAULT_BASELINE = "mse"
_SLURM_OPTIONS = ("partition", "account", "time", "memory", "cpus", "max_jobs", "sbatch")
_GRID_OPTIONS = ("methods", "suite", "backbone", "datasets", "profile", "protocol", "tune", "seeds")
WORDS = ("title", "titles", "sections", "about")
"""The report's options that only a file can give."""
REPORT_OPTIONS = ("baseline", "margin", "select", "decode", "as_published", "specificity", "by", "method", *WORDS)
_ALIASES = {"set": "settings", "plugin": "plugins"}


@dataclass(frozen=True)
class Assignment:
    """`--set [SCOPE.]KEY=V[,V...]`."""

    scope: str
    """The one method or backbone that it is for, if any."""
    key: str
    values: tuple[str, ...]

    @property
    def target(self) -> str:
        return f"{self.scope}.{self.key}" if self.scope else self.key

    @classmethod
    def parse(cls, text: str) -> "Assignment":
        target, _, listed = (part.strip() for part in text.partition("="))
        is_path = target.endswith(WEIGHTS) and listed and _exists(expand_home(listed))
        if not target or not (values := (listed,) if is_path else split_list(listed)):  # a path may hold a comma
            raise ValueError(f"takes KEY=VALUE, such as epochs=10 or lambda=0.5,1, not '{text}'")
        scope, _, key = target.rpartition(".")
        return cls(fold(scope), key, values)


# Each reader turns what users give into a field's type, or raises `ValueError` with the end of a sentence.


def _text(value: object) -> str:
    values = [*value] if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    if any(isinstance(each, Iterable) and not isinstance(each, str) for each in values):
        raise ValueError("takes a value or a list of values, with no list or table inside")
    return joined(values)


def _names(value: object) -> tuple[str, ...]:
    if not (names := split_list(_text(value))):
        raise ValueError("is empty. Give one or more, separated by commas")
    return names


def _seeds(value: object) -> tuple[int, ...]:
    ranges = []
    for text in _names(value):
        match = re.fullmatch(r"([0-9]{1,9})(?: *[-–] *([0-9]{1,9}))?", text)
        if not match or not (seeds := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"takes whole numbers from 0 to 999,999,999, such as 0,1,2 or 0-4, not '{text}'")
        ranges.append(seeds)
    if (total := sum(map(len, ranges))) > MAX_RUNS:
        raise ValueError(f"names {total:,} seeds, and the limit is {MAX_RUNS:,} runs. Give fewer")
    return tuple(dict.fromkeys(seed for seeds in ranges for seed in seeds))


def _pairs(value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{key}={_text(values)}" for key, values in _flattened(value))
    return tuple(map(str, value if isinstance(value, Iterable) and not isinstance(value, str) else [value]))


def _assignments(value: object) -> tuple[Assignment, ...]:
    return tuple(map(Assignment.parse, _pairs(value)))


def _path(value: object) -> object:
    return expand_home(value) if isinstance(value, str | os.PathLike) else value


def _paths(value: object) -> tuple[object, ...]:
    return tuple(map(_path, value if isinstance(value, Iterable) and not isinstance(value, str) else [value]))


def _folded(value: object) -> object:
    return fold(value) if isinstance(value, str) else value


def _rule(value: object) -> Rule:
    if value not in list(Rule):
        raise ValueError(f"takes {', '.join(Rule)}, not {value!r}")
    return Rule(str(value))


def _titles(value: Any) -> object:
    if not isinstance(value, Mapping):
        return value
    return {fold(name): " ".join(text.split()) if isinstance(text, str) else text for name, text in _flattened(value)}


def _between(low: float, high: float) -> Callable[[object], object]:
    def read(value: object) -> object:
        if isinstance(value, int | float) and not low <= value <= high:
            raise ValueError(f"takes a number from {low:,} to {high:,}, not {value!r}")
        return value

    return read


def _data_variable() -> Path | None:
    return expand_home(given) if (given := os.environ.get("DRBENCH_DATA")) else None


@dataclass(frozen=True)
class Study:
    """All that one command was asked for. Make it with `read_study`, which validates what a user gave.

    It is a plain dataclass, so that `bench doctor` can make one on a machine without pydantic.
    """

    # Which runs
    methods: Annotated[tuple[str, ...], _names] = ()
    datasets: Annotated[tuple[str, ...], _names] = ()
    backbone: Annotated[tuple[str, ...], _names] = ()
    seeds: Annotated[tuple[int, ...], _seeds] = (0, 1, 2)
    suite: Annotated[str | None, _folded] = None
    profile: Annotated[str, _folded] = "paper"
    protocol: Annotated[str, _folded] = "paper"
    tune: Annotated[int | None, _between(1, MAX_TRIALS)] = None
    settings: Annotated[tuple[Assignment, ...], _assignments] = ()
    plugins: Annotated[tuple[Path, ...], _paths] = ()

    # Where and how they train
    data: Annotated[Path | None, _path] = field(default_factory=_data_variable)
    results: Annotated[Path, _path] = RESULTS
    devices: Annotated[str, lambda value: _text(value).strip().lower()] = "auto"
    jobs_per_device: Annotated[int | None, _between(1, 256)] = None
    compile: Literal["auto", "on", "off"] = "auto"
    deterministic: bool = False
    no_weights: bool = False
    executor: Literal["local", "slurm"] = "local"
    partition: str | None = None
    account: str | None = None
    time: Annotated[str, _text] = "4:00:00"
    memory: str | None = None
    cpus: Annotated[int, _between(1, 4096)] = 2
    max_jobs: Annotated[int, _between(1, MAX_RUNS)] = 16
    sbatch: Annotated[tuple[str, ...], _pairs] = ()

    # How they are reported
    baseline: str | None = None
    margin: float = 1.0
    """In points: a smaller difference does not matter."""
    select: Annotated[Rule, _rule] = Rule.PAPER
    decode: Annotated[Decode, _folded] = "native"
    as_published: bool = False
    specificity: Annotated[int, _between(70, 99)] = 90
    by: str | None = None
    """A column of the label table, by whose values the results are split."""
    method: str | None = None
    """The author's own method, from which each rival is subtracted in one table."""
    titles: Annotated[dict[str, str], _titles] = field(default_factory=dict)
    """By the method's lower-case name."""
    title: str = "drbench report"
    sections: Annotated[dict[str, str], _titles] = field(default_factory=dict)
    """The page's headings, in their order, by the name that a comparison's files have, such as `frozen-cv`."""
    about: Annotated[dict[str, str], _titles] = field(default_factory=dict)
    """The author's own introduction to a section or a dataset, by its name."""

    file: Path | None = None
    """The TOML file, if it came from one with more than [report]. Only then is a report limited to its grid."""

    def __post_init__(self) -> None:
        if not 0 < self.margin < 100:
            raise InputError(f"--margin takes points above 0 and below 100, such as 1 or 0.5, not {self.margin!r}.")
        if self.compile == "on" and self.deterministic:
            raise InputError(
                "--deterministic cannot go with --compile on, which picks kernels by timing them. Leave one out."
            )
        if self.executor == "slurm" and (self.jobs_per_device or 1) > 1:
            raise InputError("On Slurm each run has a job of its own. Use --max-jobs instead of --jobs-per-device.")

    @property
    def named_methods(self) -> list[str]:
        """The methods in lower case and in order. It is empty if the study takes any."""
        names = list(dict.fromkeys(map(fold, self.methods)))
        return [] if "all" in names else names

    @property
    def reading(self) -> Reading:
        return Reading(self.select, self.decode, self.as_published)

    def changed(self, *names: str) -> dict[str, Any]:
        """Those of the named fields that are not at their defaults."""
        default = Study()
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(default, name)}

    def run_command(self) -> str:
        """The `bench run` that asks for the same runs."""
        flags = [(name, joined(value)) for name, value in self.changed(*_GRID_OPTIONS).items()]
        flags += [("set", f"{each.target}={joined(each.values)}") for each in self.settings]
        flags += [("plugin", str(path)) for path in self.plugins]
        return shlex.join(["bench", "run", *(word for name, value in flags for word in (f"--{name}", value))])

    def report_options(self) -> dict[str, Any]:
        return self.changed(*REPORT_OPTIONS)

    def to_toml(self) -> str:
        """The file that asks for the same runs and report, without what belongs to one machine."""
        import tomlkit

        stored = self.changed(*_GRID_OPTIONS) | {"plugins": [path.name for path in self.plugins]}
        stored["set"] = {each.target: _as_literals(each.values) for each in self.settings}
        stored["report"] = self.report_options()
        return tomlkit.dumps({key: value for key, value in stored.items() if value})


def read_study(file: str | os.PathLike[str] | None = None, /, **options: object) -> Study:
    """The study in a TOML file, if one is given, overridden by those options that are not None.

    Settings and plugins add to the file's. Raises `InputError` with all that is wrong.
    """
    given = _validated({key: value for key, value in options.items() if value is not None})
    study = Study() if file is None else _from_file(expand_home(file))
    targets = {each.target for each in given.get("settings", ())}
    given["settings"] = (*(each for each in study.settings if each.key not in targets), *given.get("settings", ()))
    given["plugins"] = (*study.plugins, *given.get("plugins", ()))
    if given.get("executor", study.executor) == "local" and Study(**given).changed(*_SLURM_OPTIONS):
        raise InputError("Options for Slurm were given without --executor slurm. Add that, or leave them out.")
    return replace(study, **given)


def _validated(values: Mapping[str, object], dashes: str = "--") -> dict[str, Any]:
    from pydantic import TypeAdapter, ValidationError

    hints, found, problems = get_type_hints(Study, include_extras=True), {}, Problems()
    del hints["file"]
    for key, value in values.items():
        if key not in hints:
            problems.add(str(unknown("option", key, hints)))
            continue
        kind, *readers = get_args(hints[key]) if hasattr(hints[key], "__metadata__") else [hints[key]]
        name = dashes + ("set" if key == "settings" else key.replace("_", "-") if dashes else key)
        try:
            found[key] = TypeAdapter(kind).validate_python(readers[0](value) if readers else value, strict=True)
        except ValidationError as error:
            first = error.errors()[0]
            problems.add(f"{name} {first['msg'].replace('Input should', 'must')}, not {reprlib.repr(first['input'])}.")
        except ValueError as error:
            problems.add(f"{name} {error}.")
    problems.raise_any()
    return found


def _from_file(file: Path) -> Study:
    if not file.is_file():
        raise InputError(f"The study {file} is not a file. Correct the path in --study.")
    try:
        stored = tomllib.loads(read_text(file))
        if not isinstance(report := stored.pop("report", {}), dict):
            raise InputError("report must be a table, such as [report] with a line for each entry.")
        if "method" in stored:
            raise InputError("method belongs below [report]. Did you mean 'methods'?")
        values = {_ALIASES.get(key, key.replace("-", "_")): value for key, value in (stored | report).items()}
        study = Study(**_validated(values, dashes=""), file=file if stored else None)
        for each in study.settings:
            if not each.scope and each.key in (*_GRID_OPTIONS, "plugins", "data", "results", "devices"):
                raise InputError(f"{each.key} stands below [set], where it would be a setting. Move it to the top.")
        if study.named_methods and (strays := [name for name in study.titles if name not in study.named_methods]):
            raise unknown("method among the titles", strays[0], study.named_methods)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{file} is not valid TOML: {error}. Text needs quotes, and a backslash 'single' ones."
        ) from None
    except RecursionError:
        raise InputError(f"{file} nests lists or tables too deeply to be a study.") from None
    except InputError as error:
        raise InputError(*(f"{file}: {problem}" for problem in error.problems)) from None
    return _relative_to(file.absolute().parent, study, values.keys())


def _relative_to(folder: Path, study: Study, given: Collection[str]) -> Study:
    def located(each: Assignment) -> Assignment:  # a name on the hub stays as it is
        texts = [joined(each.values)] if _exists(folder / joined(each.values)) else each.values
        return replace(each, values=tuple(str(folder / text) if _exists(folder / text) else text for text in texts))

    def located_features(name: str) -> str:
        file = name.removeprefix(FEATURES_PREFIX)
        return name if file == name else f"{FEATURES_PREFIX}{folder / expand_home(file)}"

    return replace(
        study,
        settings=tuple(located(each) if each.key.endswith(WEIGHTS) else each for each in study.settings),
        plugins=tuple(folder / path for path in study.plugins),
        backbone=tuple(map(located_features, study.backbone)),
        **{key: folder / getattr(study, key) for key in ("data", "results") if key in given},
    )


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110, since `Path.exists` raises for a list of paths that is too long a name


def _flattened(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads `dodr.k = 15` without quotes as a table in a table."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", each) for inner, each in _flattened(value))
        else:
            yield key, value


def _as_literals(texts: Iterable[str]) -> object:
    """Numbers and truth values as such, and a single value without a list."""
    pattern = r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]*[1-9])?(e-[0-9]+)?"
    values = [json.loads(text) if re.fullmatch(pattern, text) else text for text in texts]
    return values[0] if len(values) == 1 else values
