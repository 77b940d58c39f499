"""The model and the caches that a spec describes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from drbench.backbones import BackboneCard, backbone_card, network_of
from drbench.profiles import PROFILES
from drbench.settings import build
from drbench.spec import WEIGHTS, RunSpec
from drbench.training.backbones import Backbone, build_backbone, outline_backbone
from drbench.training.caches import Caches
from drbench.training.device import Compute
from drbench.training.grader import Grader, task_for
from drbench.training.plugins import all_methods
from drbench.training.trainer import seed_generators
from drbench_datasets.dataset import Dataset
from drbench_datasets.files import fold
from drbench_methods import Method


def method_class(spec: RunSpec, plugins: Iterable[Path]) -> type[Method] | None:
    """None unless the method is at hand in the run's own version."""
    registered = all_methods(plugins).get(fold(spec.method))
    return registered.method if registered and registered.version == spec.method_version else None


@dataclass(frozen=True)
class Assembly:
    spec: RunSpec
    kind: type[Method]
    files: Mapping[str, Path]
    """The pretrained files, by the keys of `spec.weights`."""
    compute: Compute

    @cached_property
    def card(self) -> BackboneCard:
        return network_of(backbone_card(self.spec.backbone), self._stand_ins)

    @cached_property
    def outline(self) -> Backbone:
        return outline_backbone(self.card, self.spec.recipe, needs_tokens=self.kind.needs_tokens)

    def grader(self, trained: Mapping[str, Tensor] | None = None) -> Grader:
        """With the tensors that a run trained, or else as it is before the first step."""
        spec, recipe = self.spec, self.spec.recipe
        is_all_trained = trained is not None and not self.outline.has_frozen_part
        card = replace(self.card, repository=None) if is_all_trained else self.card
        backbone = build_backbone(card, recipe, self.files.get(WEIGHTS), needs_tokens=self.kind.needs_tokens)
        task = task_for(self.outline, recipe, spec.description.num_grades)
        task = replace(task, seed=spec.seed, backbone=spec.backbone, weights=self.files, stand_ins=self._stand_ins)
        seed_generators(spec.seed, epoch=0)
        grader = Grader(backbone, self.kind(task, build(self.kind.Config, spec.config)), recipe.dropout, self.compute)
        if trained is not None:
            grader.load_trained_state(dict(trained))
        return grader

    def caches(self, dataset: Dataset, folder: Path) -> Caches:
        digest = self.spec.weights.get(WEIGHTS, "")
        return Caches.plan(dataset, self.card, digest, self.spec.recipe, self.outline, self.compute.dtype, folder)

    @property
    def _stand_ins(self) -> bool:
        return PROFILES[self.spec.profile].stand_ins
