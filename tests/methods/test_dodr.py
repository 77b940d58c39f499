import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drbench.core.settings import build
from drbench_methods import Task
from drbench_methods.dodr import odr_loss, transition_matrix
from drbench_methods.mse import Mse
from drbench_methods.registry import registry
from support import assert_golden, f64, features_of, golden


@st.composite
def batches(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10_000)))
    size = draw(st.integers(2, 24))
    values = torch.randn(size, 7, generator=generator, dtype=torch.float64)
    return values[:, 1:], values[:, 0], torch.randint(5, (size,), generator=generator), draw(st.integers(1, 30))


def method(name, dim=6):
    registered = registry()[name]
    return registered.method(Task(dim, 5), build(registered.method.Config, registered.preset.settings)).double()


@golden("dodr")
def test_value_and_gradients_match_the_authors_code(case):
    features, scores = f64(case["features"], grad=True), f64(case["scores"], grad=True)
    loss = odr_loss(features, scores, torch.tensor(case["grades"]), k=case["k"], scales=case["scales"])
    loss.backward()
    assert_golden(loss, case["loss"], rtol=1e-5)
    assert_golden(scores.grad, case["grad_scores"], rtol=1e-5)
    assert_golden(features.grad, case["grad_features"], rtol=1e-5)


@given(batches())
def test_walks_never_reach_a_lower_grade_and_rows_sum_to_one(batch):
    features, _, grades, k = batch
    step = transition_matrix(features, grades, k=k)
    for length in (1, 2, 3):
        walk = torch.linalg.matrix_power(step, length)
        assert not walk[grades[:, None] > grades].any()
        assert_golden(walk.sum(dim=1), 1)


@given(batches())
def test_perfect_scores_cost_nothing_except_in_two_ablations(batch):
    features, _, grades, k = batch
    scores = grades.double()
    neighbours_differ = bool(transition_matrix(features, grades, k=k)[grades[:, None] != grades].any())
    assert odr_loss(features, scores, grades, k=k) == 0
    assert (odr_loss(features, scores, grades, k=k, directed=False) > 0) == neighbours_differ
    assert (odr_loss(features, scores, grades, k=k, reverse_penalty=True) > 0) == neighbours_differ


@given(batches())
def test_order_feature_scale_and_score_offset_do_not_matter(batch):
    features, scores, grades, k = batch
    loss = odr_loss(features, scores, grades, k=k)
    order = torch.randperm(len(grades))
    assert_golden(odr_loss(features[order], scores[order], grades[order], k=k), loss)
    assert_golden(odr_loss(features * 7, scores, grades, k=k), loss, rtol=1e-3)
    assert_golden(odr_loss(features, scores + 3, grades, k=k), loss)


def test_a_batch_of_one_costs_nothing():
    assert odr_loss(torch.randn(1, 4), torch.randn(1), torch.tensor([2])) == 0


@pytest.mark.parametrize("k", [2, 25])
def test_duplicate_images_keep_gradients_finite(k):
    features = (100 * torch.randn(2, 768)).repeat(4, 1).requires_grad_()
    scores = torch.randn(8, requires_grad=True)
    grades = torch.tensor([0, 1, 2, 3, 4, 0, 1, 2])
    odr_loss(features, scores, grades, k=k).backward()
    assert features.grad.isfinite().all() and scores.grad.isfinite().all()
    assert (transition_matrix(features, grades, k=k).diagonal() > 0).all()


def test_the_graph_is_built_in_float32_under_autocast():
    features, scores, grades = torch.randn(32, 64).bfloat16(), torch.randn(32).bfloat16(), torch.randint(5, (32,))
    with torch.autocast("cpu", torch.bfloat16):
        loss = odr_loss(features, scores, grades)
    assert loss.dtype == torch.float32
    assert loss == odr_loss(features.float(), scores.float(), grades)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dodr", {}),
        ("dodr-no-dir", {"directed": False}),
        ("dodr-no-fc", {"reverse_penalty": True}),
        ("dodr-no-msd", {"scales": (1,)}),
    ],
)
def test_each_name_trains_its_own_loss(name, options):
    model, pooled, grades = method(name), torch.randn(40, 6).double(), torch.randint(5, (40,))
    scores = model.head(pooled)[:, 0]
    terms = model.loss(features_of(pooled), grades)
    assert terms["odr"] == odr_loss(pooled, scores, grades, **options)
    assert_golden(terms["mse"], ((scores - grades) ** 2).mean().item())


def test_two_images_by_hand():
    # σ = 1/2 for both, so the edge weighs e⁻⁴ beside a self-loop of 2.
    features, grades, hop = f64([[0], [1]]), torch.tensor([0, 1]), 1 / (1 + 2 * torch.e**4)
    falling, rising = f64([3, 1]), f64([1, 3])
    assert_golden(odr_loss(features, falling, grades, scales=(1,)), hop, rtol=1e-2)
    assert_golden(odr_loss(features, rising, grades, scales=(1,), reverse_penalty=True), hop, rtol=1e-2)
    assert_golden(odr_loss(features, rising, grades, scales=(1,), directed=False), hop, rtol=1e-2)
    assert odr_loss(features, rising, grades) == 0


def test_scores_round_halves_to_even_and_are_clipped():
    model = Mse(Task(1, 5))
    model.load_state_dict({"head.weight": torch.ones(1, 1), "head.bias": torch.zeros(1)})
    scores = torch.tensor([-3, 0.5, 1.5, 2.5, 3.5, 2.51, 9])
    prediction = model.predict(features_of(scores[:, None]))
    assert prediction.grade.tolist() == [0, 0, 2, 2, 4, 3, 4]
    assert torch.equal(prediction.score, scores)
