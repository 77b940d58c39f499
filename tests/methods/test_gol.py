import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drbench_methods import Task
from drbench_methods.gol import Gol, gol_loss, initial_references, nearest_neighbours, sample_pairs
from support import assert_golden, f64, features_of, golden


def with_bank(bank, grades, neighbours):
    method = Gol(Task(bank.shape[1], 5), Gol.Config(neighbours=neighbours))
    method.set_training_features(bank, grades)
    return method


@golden("gol", "loss")
def test_loss_matches_the_authors_code_at_any_scale(case):
    inputs, expected = case["inputs"], case["expected"]
    features, references = f64(inputs["features"], grad=True), f64(inputs["references"], grad=True)
    grades, pairs = torch.tensor(inputs["labels"]), torch.tensor(inputs["pairs"])

    def terms(features, references, pairs=pairs):
        return gol_loss(features, references, grades, pairs, tolerance=case["parameters"]["tau"])

    for found in (
        terms(features, references),
        terms(features * (1 + torch.rand(10, 1)), references * (1 + torch.rand(5, 1))),
    ):
        for name, term in found.items():
            assert_golden(term, expected[name])
        assert_golden(sum(found.values()), expected["total"])
    unequal = [pair[None] for pair in pairs if grades[pair[0]] != grades[pair[1]]]
    assert_golden(
        torch.stack([terms(features, references, pair)["order"] for pair in unequal]), expected["order_per_pair"]
    )
    assert torch.autograd.gradcheck(lambda *tensors: tuple(terms(*tensors).values()), (features, references))


@golden("gol", "decode")
def test_decoding_matches_the_authors_code_at_any_scale(case):
    inputs, expected, k = case["inputs"], case["expected"], case["parameters"]["k"]
    bank, queries = f64(inputs["bank_features"]) * (1 + torch.rand(10, 1)), 9 * f64(inputs["query_features"])
    assert nearest_neighbours(queries, bank, k).tolist() == expected["neighbours"]
    prediction = with_bank(bank, torch.tensor(inputs["bank_labels"]), k).predict(features_of(queries))
    assert (prediction.score.tolist(), prediction.grade.tolist()) == (expected["scores"], expected["grades"])


@pytest.mark.parametrize("num_grades", [2, 5, 8])
def test_references_start_on_half_a_great_circle(num_grades):
    references = initial_references(num_grades, 16)
    assert_golden(references.norm(dim=1), 1, atol=1e-6)
    assert_golden((references[1:] * references[:-1]).sum(dim=1), math.cos(math.pi / (num_grades - 1)), atol=1e-6)
    assert_golden(references[-1], -references[0], atol=1e-6)


def test_images_on_their_references_cost_nothing_and_reversed_ones_much():
    references, grades = initial_references(5, 8).double(), torch.arange(5).repeat(2)
    pairs = (~torch.eye(10, dtype=torch.bool)).nonzero()
    points = references[grades].requires_grad_()
    ideal = gol_loss(points, references, grades, pairs, tolerance=0, margin=0.1)
    sum(ideal.values()).backward()
    assert ideal["centre"] == 0 and ideal["order"] < 1e-6 and ideal["metric"] == 0 and points.grad.isfinite().all()
    assert gol_loss(points, references, grades, pairs, tolerance=0, margin=0.25)["metric"] > 0
    assert gol_loss(references[4 - grades], references, grades, pairs)["order"] > 10


@given(st.lists(st.integers(0, 4), min_size=1, max_size=40).map(torch.tensor), st.integers(0, 1))
def test_the_sampler_fills_each_group_without_repeats_and_the_loss_stays_finite(grades, tolerance):
    pairs, used = sample_pairs(grades, tolerance=tolerance)
    kept = pairs[used]
    assert len({frozenset(pair) for pair in kept.tolist()}) == len(kept) and (kept[:, 0] != kept[:, 1]).all()
    gaps, all_gaps = grades[kept[:, 0]] - grades[kept[:, 1]], torch.pdist(grades[:, None].float())
    assert (gaps.abs() <= tolerance).sum() == min(32, (all_gaps <= tolerance).sum())
    assert max((gaps > tolerance).sum(), (gaps < -tolerance).sum()) <= 32
    assert (gaps.abs() > tolerance).sum() >= min(32, (all_gaps > tolerance).sum())

    features, references = torch.randn(len(grades), 6, requires_grad=True), initial_references(5, 6)
    masked = gol_loss(features, references, grades, pairs, used, tolerance=tolerance)
    torch.testing.assert_close(masked, gol_loss(features, references, grades, kept, tolerance=tolerance))
    sum(masked.values()).backward()
    assert features.grad.isfinite().all()


def test_pairs_are_oriented_by_a_fair_coin():
    firsts = [int(pairs[used][0, 0]) for pairs, used in (sample_pairs(torch.tensor([0, 4])) for _ in range(400))]
    assert 160 < sum(firsts) < 240


def test_the_bank_decides_and_travels_with_the_checkpoint():
    bank, grades, queries = torch.randn(30, 6), torch.arange(30) % 5, features_of(torch.randn(8, 6))
    method = with_bank(bank, grades, 3)
    scores = method.predict(queries).score
    assert not torch.equal(with_bank(bank, 4 - grades, 3).predict(queries).score, scores)
    reloaded = Gol(Task(6, 5), method.config)
    reloaded.load_state_dict({**method.state_dict(), "references": torch.randn(5, 6)})
    assert torch.equal(reloaded.predict(queries).score, scores)
    assert (with_bank(bank, grades, 99).predict(queries).score == 2).all()


def test_ties_go_to_the_lower_index():
    assert nearest_neighbours(torch.randn(1, 768), torch.randn(1, 768).repeat(50, 1), 3).tolist() == [[0, 1, 2]]


def test_a_frozen_backbone_gets_a_trained_layer():
    assert [len(list(Gol(Task(6, 5, frozen_backbone=frozen)).parameters())) for frozen in (False, True)] == [1, 3]
