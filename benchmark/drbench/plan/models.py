"""Builds each model before any run starts, to learn whether it can be built and how large it is."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from torch import nn

from drbench.core.decoders import NEED_PROBABILITIES
from drbench.core.settings import Value, describe, field_names
from drbench.core.spec import WEIGHTS
from drbench.core.wording import Tell
from drbench.errors import InputError, Problems
from drbench.plan.runs import Variant
from drbench.training.assembly import SHAPING_KEYS, Assembly
from drbench.training.backbones import Backbone
from drbench.training.checkpoints import open_checkpoint
from drbench.training.contract import check_contract, gives_probabilities
from drbench.training.device import generators_restored
from drbench.training.grader import count_trained
from drbench.training.plugins import place_of
from drbench.training.tuning import draw_trials
from drbench_datasets.cards import GRADE_FOLDERS
from drbench_methods import Method

Files = Mapping[str, Path] | None
"""The pretrained files by their settings. With None, stand-ins replace the method's pretrained parts."""


def assembly_of(variant: Variant, num_grades: int = len(GRADE_FOLDERS), files: Files = None) -> Assembly:
    assembly = Assembly(variant.method.method, variant.config, variant.network, variant.recipe, num_grades, files or {})
    return replace(assembly, stand_ins=variant.profile.stand_ins or files is None)


def outline_of(variant: Variant) -> Backbone:
    return assembly_of(variant).outline


def method_of(variant: Variant, num_grades: int, files: Files, drawn: Mapping[str, Value] | None = None) -> Method:
    outline_of(variant)  # its faults are not the method's
    try:
        with redirect_stdout(sys.stderr):
            return assembly_of(variant, num_grades, files).for_trial(drawn or {}).method()
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        who = place_of(variant.method, error, "__init__")
        trial = f" with {describe(drawn)} from its search_space" if drawn else ""
        raise InputError(f"{who} cannot be built on {variant.backbone.name}{trial}: {cause}.") from None


def trained_size(variant: Variant, num_grades: int) -> tuple[int, int]:
    """The number of trained parameters in the backbone, and above it."""
    above = nn.ModuleList([*assembly_of(variant).necks(), method_of(variant, num_grades, files=None)])
    return count_trained(outline_of(variant)), count_trained(above)


@generators_restored()
def check_models(cases: Iterable[tuple[Variant, int, Files]], problems: Problems, note: Tell) -> None:
    """Note each variant that cannot be built for its number of grades, or whose files do not fit."""
    checkpoints, methods = {}, {}
    for variant, num_grades, files in cases:
        recipe, backbone = variant.recipe, variant.backbone.name
        if files and WEIGHTS in files and not variant.backbone.features:
            checkpoints[backbone, recipe.image_size, files[WEIGHTS]] = (variant, files[WEIGHTS])
        shape = backbone, num_grades, *(getattr(recipe, key) for key in (*SHAPING_KEYS, "neck", "decode"))
        methods[variant.name, repr(variant.config), repr(variant.search_space), shape] = (variant, num_grades, files)
    for variant, path in checkpoints.values():
        with problems.collect():
            unadapted = replace(variant, recipe=replace(variant.recipe, lora=0))
            checkpoint = open_checkpoint(variant.backbone, path, outline_of(unadapted).model)
            if variant.weights and (description := checkpoint.describe(path)):
                note(description)
    for variant, num_grades, files in methods.values():
        with problems.collect():
            method = method_of(variant, num_grades, files)
            if variant.method.source:  # the tests hold the built-in methods to the same contract
                check_contract(variant.method, method.task, variant.config)
            if (decode := variant.recipe.decode) in NEED_PROBABILITIES and not gives_probabilities(method):
                raise InputError(
                    f"decode={decode} needs probabilities, and {variant.name} gives only a score. Use native, rescaled "
                    f"or thresholds for it, or name the methods that it is for, as in --set ce.decode={decode}."
                )
            own = [axis for axis in variant.search_space if axis.key in field_names(variant.config)]
            for drawn in filter(None, draw_trials(own, variant.tune).values()):
                method_of(variant, num_grades, files, drawn)
