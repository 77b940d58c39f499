import itertools

import pytest
import torch

from drbench.errors import InputError
from drbench_methods import Features, Task
from drbench_methods.rnc import Rnc, rnc_loss
from support import assert_golden, f64, features_of, golden, plan


@golden("rnc")
def test_the_loss_and_its_gradient_match_the_authors_code(case):
    features = f64(case["features"], grad=True)
    loss = rnc_loss(features, torch.tensor(case["grades"]))
    loss.backward()
    assert_golden(loss, case["loss"])
    assert_golden(features.grad, case["grad_features"])


@pytest.mark.parametrize(("images", "views", "num_grades"), [(2, 2, 2), (7, 2, 5), (5, 3, 9)])
def test_the_loss_equals_its_formula_pair_by_pair(images, views, num_grades):
    features, grades = torch.randn(images, views, 4).double(), torch.randint(num_grades, (images,))
    z, y = features.flatten(0, 1), grades.repeat_interleave(views)
    s, terms = -(z[:, None] - z).norm(dim=2) / 0.7, []
    for i, j in itertools.permutations(range(len(z)), 2):
        rivals = [k for k in range(len(z)) if k != i and abs(y[i] - y[k]) >= abs(y[i] - y[j])]
        terms.append(s[i, rivals].logsumexp(dim=0) - s[i, j])
    assert_golden(rnc_loss(features, grades, temperature=0.7), torch.stack(terms).mean())


@pytest.mark.parametrize("scale", [0, 1, 1000])
def test_identical_views_and_images_keep_the_gradient_small(scale):
    features = (scale * torch.randn(3, 1, 256)).repeat(2, 2, 1).requires_grad_()
    rnc_loss(features, torch.tensor([0, 1, 2, 0, 4, 3])).backward()
    assert features.grad.norm() < 1


def test_only_the_contrast_trains_the_features_and_only_the_l1_term_the_score():
    method, pooled = Rnc(Task(8, 5)), torch.randn(2, 5, 8, requires_grad=True)
    terms = method.loss(Features(pooled[0], torch.arange(5), views=tuple(map(features_of, pooled))), torch.arange(5))
    reached = {
        name: [each is not None for each in torch.autograd.grad(term, [pooled, method.head.weight], allow_unused=True)]
        for name, term in terms.items()
    }
    assert reached == {"rnc": [True, False], "l1": [False, True]}


@pytest.mark.parametrize("blocks", ["none", "0"])
def test_it_refuses_features_that_nothing_can_move(places, blocks):
    with pytest.raises(InputError, match="--set neck="):
        plan(places, "rnc", f"trainable_blocks={blocks}")
    assert plan(places, "rnc", f"trainable_blocks={blocks}", "neck=8")


def test_the_temperature_must_be_positive():
    with pytest.raises(ValueError, match="temperature"):
        Rnc.Config(temperature=0)
