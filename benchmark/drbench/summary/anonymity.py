"""Takes out of a summary what could name its author or her machine."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from drbench.settings import Value
from drbench.spec import WEIGHTS, RunSpec
from drbench_datasets.files import digest_of

_PUBLIC_FLAGS = ("methods", "datasets", "backbone", "seeds", "suite", "profile", "protocol", "tune", "set")
_FILE_FLAGS = ("plugin", "study")
_PATH = re.compile(r"[/\\]")


def public_spec(spec: RunSpec) -> RunSpec:
    """It keeps its id, even where a setting of a plugin was a path."""
    about = spec.description
    settings, overrides = without_paths(about.settings), without_paths(about.overrides)
    about = replace(about, command=_public_command(about.command), settings=settings, overrides=overrides, suffixes=[])
    config = without_paths(spec.config)
    space = [replace(axis, values=[*map(public_value, axis.values)]) for axis in spec.search_space]
    is_same_id = (config, space) == (spec.config, spec.search_space)
    known_id = spec.known_cell_id if is_same_id else spec.cell_id
    return replace(spec, description=about, config=config, search_space=space, known_cell_id=known_id)


def public_environment(facts: Mapping[str, object]) -> dict[str, str]:
    """Without the Slurm job, and without the commit of the user's own repository, which a search would find."""
    public = re.compile(r"(earlier\.)?(device|number_type|git_commit|version\..*)")
    return {key: str(value) for key, value in facts.items() if public.fullmatch(key)}


def without_paths(values: Mapping[str, Value]) -> dict[str, Value]:
    return {key: public_value(value) for key, value in values.items()}


def public_value(value: Value) -> Value:
    return f"path-{digest_of(value)[:8]}" if isinstance(value, str) and _PATH.search(value) else value


def _public_command(command: str) -> str:
    try:
        given = shlex.split(command)
    except ValueError:  # cut short inside a quotation
        return ""
    words = [part for word in given for part in (word.split("=", 1) if word.startswith("--") else [word])]
    kept = []
    for flag, value in pairwise(words):
        name, (key, _, setting) = flag.removeprefix("--"), value.partition("=")
        if name == "set" and (key.strip().endswith(WEIGHTS) or _PATH.search(setting)):
            value = f"{key}=PATH"
        if flag.startswith("--") and name in (*_PUBLIC_FLAGS, *_FILE_FLAGS):
            kept += [flag, "FILE" if name in _FILE_FLAGS else value]
    if kept == given[2:]:
        return command
    return shlex.join(["bench", "run", *kept]) if kept else " ".join(given[:2])
