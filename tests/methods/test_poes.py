import pytest
import torch

from drbench_methods import Task
from drbench_methods.parts import mean_decode
from drbench_methods.poes import Poes, gaussian_distance, mine_triplets, poes_loss
from support import assert_golden, f64, features_of, golden


def terms(mean, log_variance, grades):
    return poes_loss(torch.zeros(1, len(grades), 5), mean, log_variance, torch.tensor(grades))


@golden("poes", "loss")
def test_loss_matches_the_authors_code(case):
    inputs, expected = case["inputs"], case["expected"]
    logits, mean, log_variance = (f64(inputs[key], grad=True) for key in ("logits", "mean", "log_variance"))
    grades = torch.tensor(inputs["labels"])
    second, third, valid = mine_triplets(grades)
    assert second.tolist() == expected["second_index"]
    assert [int(j) if ok else None for j, ok in zip(third, valid, strict=True)] == expected["third_index"]
    assert_golden(gaussian_distance(mean, log_variance, second), expected["distance_to_second"])
    to_third = [distance for distance in expected["distance_to_third"] if distance is not None]
    assert_golden(gaussian_distance(mean, log_variance, third)[valid], to_third)
    found = poes_loss(logits, mean, log_variance, grades)
    for name, term in found.items():
        assert_golden(term, expected[name])
    assert_golden(found["cross_entropy"] + 1e-4 * (found["kl"] + found["ordinal"]), expected["total"])
    assert torch.autograd.gradcheck(lambda m, v: poes_loss(logits, m, v, grades)["ordinal"], (mean, log_variance))


@golden("poes", "decode")
def test_decoding_matches_the_authors_code(case):
    prediction = mean_decode(f64(case["inputs"]["logits"]))
    assert_golden(prediction.score, case["expected"]["scores"])
    assert prediction.grade.tolist() == case["expected"]["grades"]


def test_the_distance_is_symmetric_and_euclidean_for_unit_variances():
    mean, log_variance, swap = torch.randn(2, 6).double(), torch.randn(2, 6).double(), torch.tensor([1, 0])
    there, back = gaussian_distance(mean, log_variance, swap)
    assert_golden(there, back)
    assert not gaussian_distance(mean, log_variance, torch.arange(2)).any()
    assert_golden(gaussian_distance(mean, 0 * mean, swap), (mean[0] - mean[1]).square().sum())
    assert terms(0 * mean, 0 * mean, [0, 1])["kl"] == 0


@pytest.mark.parametrize(("grades", "expected"), [([0, 2, 2, 4, 1], 5), ([3, 3, 3], 0), ([0, 4], 0), ([1], 0)])
def test_identical_gaussians_cost_the_margin_if_any_triplet_is_valid(grades, expected):
    mean = torch.ones(len(grades), 4, requires_grad=True)
    ordinal = terms(mean, mean, grades)["ordinal"]
    ordinal.backward()
    assert ordinal == expected and mean.grad.isfinite().all()


def test_well_ordered_means_cost_nothing():
    grades = [0, 2, 2, 4, 1]
    mean = torch.tensor([[3.0 * grade, 0] for grade in grades])
    assert terms(mean, 0 * mean, grades)["ordinal"] == 0
    assert mine_triplets(torch.tensor(grades))[1].tolist() == [4, 4, 4, 0, 3]


def test_training_really_draws():
    method = Poes(Task(8, 5), Poes.Config(kl_weight=0, ordinal_weight=0, draw_dropout=0))
    features, grades = features_of(torch.randn(6, 8)), torch.arange(6) % 5
    first, second = (sum(method.loss(features, grades).values()) for _ in range(2))
    first.backward()
    assert first != second and method.log_variance.weight.grad.abs().sum() > 0


def test_a_batch_of_one_leaves_the_running_statistics_alone():
    method = Poes(Task(8, 5))
    method.loss(features_of(torch.randn(1, 8)), torch.tensor([2]))
    assert not method.norm.running_mean.any()
    method.loss(features_of(torch.randn(2, 8)), torch.tensor([2, 3]))
    assert method.norm.running_mean.any()
