"""Builds each model before any run starts, to learn whether it can be built and how large it is."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from drbench.errors import InputError, Problems
from drbench.schedule.grid import Variant
from drbench.spec import WEIGHTS
from drbench.training.backbones import Backbone, outline_backbone
from drbench.training.backbones.checkpoints import read_checkpoint
from drbench.training.contract import check_contract
from drbench.training.grader import task_for
from drbench.training.plugins import blame
from drbench_methods import Method, Task

_outlines: dict[object, Backbone] = {}


def outline_of(variant: Variant) -> Backbone:
    recipe, needs_tokens = variant.recipe, variant.method.method.needs_tokens
    key = (variant.backbone.name, variant.profile.stand_ins, recipe.image_size, recipe.trainable_blocks, needs_tokens)
    if key not in _outlines:
        _outlines[key] = outline_backbone(variant.network, recipe, needs_tokens=needs_tokens)
    return _outlines[key]


def method_of(variant: Variant, num_grades: int, files: Mapping[str, Path] | None) -> Method:
    """Without `files`, stand-ins replace the method's pretrained parts."""
    task: Task = task_for(outline_of(variant), variant.recipe, num_grades)
    task = replace(task, backbone=variant.backbone.name, stand_ins=variant.profile.stand_ins or files is None)
    try:
        with redirect_stdout(sys.stderr):
            return variant.method.method(replace(task, weights=files or {}), variant.config)
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        who = blame(variant.method, error, "__init__")
        raise InputError(f"{who} cannot be built on {variant.backbone.name}: {cause}.") from None


def rehearse(cases: Iterable[tuple[Variant, int, Mapping[str, Path]]], problems: Problems) -> None:
    """Note each variant that cannot be built for its number of grades, or whose files do not fit."""
    checkpoints, methods = {}, {}
    for variant, num_grades, files in cases:
        recipe, backbone = variant.recipe, variant.backbone.name
        if WEIGHTS in files:
            checkpoints[backbone, recipe.image_size, files[WEIGHTS]] = (variant, files[WEIGHTS])
        shape = (backbone, recipe.image_size, recipe.trainable_blocks, num_grades)
        methods[variant.name, repr(variant.config), shape] = (variant, num_grades, files)
    for variant, path in checkpoints.values():
        with problems.collect():
            read_checkpoint(variant.backbone, path, outline_of(variant).model)
    for variant, num_grades, files in methods.values():
        with problems.collect():
            task = method_of(variant, num_grades, files).task
            if variant.method.source:  # the tests hold the built-in methods to the same contract
                check_contract(variant.method, task, variant.config)
