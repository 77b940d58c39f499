"""What holds for each registered method, so that a new one is tested without an edit here."""

from dataclasses import replace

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
from drbench_methods import Estimator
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
    direction = torch.randn(method.task.dim)

    def batch():
        grades = torch.arange(40) % 5
        noise = torch.randn(method.training_views, 40, 4, method.task.dim)
        tokens = (grades[:, None, None] - 2) * direction + noise + direction.roll(1)
        views = tuple(features_of(view.mean(dim=1), view) for view in tokens)
        return replace(views[0], views=views), grades

    method.start_epoch(1)
    if isinstance(method, Estimator):
        features, grades = batch()
        method.fit(0, features.pooled, grades)
    else:
        optimiser = torch.optim.Adam(method.parameters(), 3e-3)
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
    epochs = 8 if issubclass(registry()[name].method, Estimator) else 2  # one for each candidate
    assert predictions(folder)["grade"].shape == (epochs, 15)


@pytest.mark.parametrize("name", sorted(registry().keys() - {"ridge", "logistic", "gol", "clipdr", "ord2seq"}))
def test_it_can_start_at_the_training_grades(name):
    """The methods left out have no head with a bias, but for Ord2Seq, whose own tests check its outputs."""
    counts, variant = torch.tensor([8, 1, 6, 3, 2]), smoke_variant(name)
    task = replace(method_of(variant, 5, None).task, grade_counts=tuple(counts.tolist()))
    prediction = variant.method.method(task, variant.config).eval().predict(features_of(torch.randn(3, task.dim)))
    torch.testing.assert_close(prediction.score.float(), torch.full((3,), 1.5))
    if prediction.probabilities is not None:
        torch.testing.assert_close(prediction.probabilities, (counts / 20).expand(3, -1))


def test_one_name_has_one_meaning():
    keys = [key for config in {each.method.Config for each in registry().values()} for key in field_names(config)]
    assert len({*keys, *SHARED_KEYS}) == len(keys) + len(SHARED_KEYS)
