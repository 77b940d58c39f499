import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from drbench_methods.corn import corn_decode, corn_loss
from support import assert_golden, f64, golden

grade_lists = st.lists(st.integers(0, 4), min_size=1, max_size=12).map(torch.tensor)


@golden("corn", "loss")
def test_loss_matches_the_authors_code_and_its_gradient_the_formula(case):
    logits, grades = f64(case["inputs"]["logits"], grad=True), torch.tensor(case["inputs"]["labels"])
    loss = corn_loss(logits, grades)
    loss.backward()
    assert_golden(loss, case["expected"]["loss"])
    k, y = torch.arange(4), grades[:, None]
    expected = (logits.detach().sigmoid() - (y > k).double()) * (y >= k) / (grades + 1).clamp(max=4).sum()
    assert_golden(logits.grad, expected)


@golden("corn", "decode")
def test_decoding_matches_the_authors_code(case):
    assert corn_decode(f64(case["inputs"]["logits"])).grade.tolist() == case["expected"]["grades"]


@given(st.lists(st.floats(-50, 50), min_size=1, max_size=7))
def test_any_logits_give_a_distribution_whose_mean_is_the_score(logits):
    prediction = corn_decode(f64([logits]))
    assert (prediction.probabilities >= 0).all()  # so the cumulative probabilities never rise
    assert_golden(prediction.probabilities.sum(), 1)
    assert_golden(prediction.probabilities @ torch.arange(len(logits) + 1).double(), prediction.score)


@given(grade_lists)
def test_only_outputs_up_to_the_true_grade_get_a_gradient(grades):
    logits = torch.randn(len(grades), 4, requires_grad=True)
    corn_loss(logits, grades).backward()
    assert torch.equal(logits.grad != 0, torch.arange(4) <= grades[:, None])


@given(grade_lists)
def test_zero_logits_cost_ln_2(grades):
    assert_golden(corn_loss(torch.zeros(len(grades), 4).double(), grades), math.log(2))


def test_the_product_decides_and_not_each_logit():
    assert corn_decode(f64([[0.5] * 4, [-2, 5, 5, 5]])).grade.tolist() == [1, 0]


def test_huge_logits_stay_finite():
    logits = torch.tensor([[1000.0] * 4, [-1000.0] * 4], requires_grad=True)
    loss = corn_loss(logits, torch.tensor([0, 4]))
    loss.backward()
    assert loss == 1000 and logits.grad.isfinite().all()
