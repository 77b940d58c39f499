"""What holds for each registered method, so that a new one is tested without an edit here."""

import pytest
import torch

from drbench.core.backbones import BACKBONES
from drbench.core.catalogue import PROFILES
from drbench.core.settings import field_names
from drbench.core.spec import SHARED_KEYS
from drbench.metrics import qwk
from drbench.plan.models import method_of
from drbench.plan.runs import resolve
from drbench.training.contract import check_contract
from drbench_methods.registry import registry
from support import features_of, predictions, train_here

every_method = pytest.mark.parametrize("name", registry())


def smoke_variant(name):
    return resolve(registry()[name], BACKBONES["tiny"], PROFILES["smoke"], {})


@every_method
@pytest.mark.parametrize("num_grades", [2, 5, 7])
def test_it_keeps_the_contract(name, num_grades):
    variant = smoke_variant(name)
    check_contract(variant.method, method_of(variant, num_grades, None).task, variant.config)


@every_method
def test_it_learns_to_grade_features_that_show_the_grade(name):
    method = method_of(smoke_variant(name), 5, None).train()
    optimiser, direction = torch.optim.Adam(method.parameters(), 3e-3), torch.randn(method.task.dim)

    def batch():
        grades = torch.arange(40) % 5
        tokens = (grades[:, None, None] - 2) * direction + torch.randn(40, 4, method.task.dim) + direction.roll(1)
        return features_of(tokens.mean(dim=1), tokens), grades

    method.start_epoch(1)
    for _ in range(150):
        optimiser.zero_grad()
        sum(method.loss(*batch()).values()).backward()
        optimiser.step()
    features, grades = batch()
    with torch.no_grad():
        method.eval().set_training_features(batch()[0].pooled, grades)
        assert qwk(grades, method.predict(features).grade) > 0.8


@every_method
def test_it_runs_in_mixed_precision_with_a_last_batch_of_one(places, name):
    [folder] = train_here(places, name, "precision=mixed", "trainable_blocks=1", "batch_size=13")
    assert predictions(folder)["grade"].shape == (2, 15)


def test_one_name_has_one_meaning():
    keys = [key for config in {each.method.Config for each in registry().values()} for key in field_names(config)]
    assert len({*keys, *SHARED_KEYS}) == len(keys) + len(SHARED_KEYS)
