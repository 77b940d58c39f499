import json
import math
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drbench.core.settings import values_of
from drbench.metrics import qwk
from drbench_methods import Features, Task
from drbench_methods.cdwce import cdwce_loss
from drbench_methods.ce import CrossEntropy, ce_loss
from drbench_methods.clm import Clm, clm_decode, clm_loss
from drbench_methods.focal import focal_loss
from drbench_methods.kappa import kappa_loss
from drbench_methods.orcnn import orcnn_decode
from drbench_methods.registry import registry
from support import REPOSITORY, assert_golden, f64, features_of

GOLDEN = json.loads((REPOSITORY / "tests/golden/baselines.json").read_text())
SOFTMAX = ["ce", "focal", "sord", "binomial", "kappa", "emd", "cdwce", "meanvar"]
BASELINES = [*SOFTMAX, "orcnn", "coral", "clm"]

logit_lists = st.lists(st.floats(-50, 50), min_size=1, max_size=7)


def loss_of(name):
    return getattr(import_module(f"drbench_methods.{name}"), f"{name}_loss")


def build(name, task, **settings):
    kind = registry()[name].method
    return kind(task, kind.Config(**settings))


def batch(name, num_grades, size=12):
    generator = torch.Generator().manual_seed(num_grades)
    logits = 2 * torch.randn(size, num_grades - (name not in SOFTMAX), generator=generator, dtype=torch.float64)
    return logits.sort().values if name == "clm" else logits, torch.arange(size) % num_grades


def by_formula(name, z, y):
    """One image's loss, in plain arithmetic."""
    p, sigmoids = [math.exp(each) / sum(map(math.exp, z)) for each in z], [1 / (1 + math.exp(-each)) for each in z]
    n, mean = len(z) - 1, sum(k * each for k, each in enumerate(p))
    match name:
        case "orcnn" | "coral":
            return -sum(math.log(each if y > k else 1 - each) for k, each in enumerate(sigmoids))
        case "clm":
            return -math.log([*sigmoids, 1][y] - [0, *sigmoids][y])
        case "ce":
            return -math.log(p[y])
        case "focal":
            return -((1 - p[y]) ** 2) * math.log(p[y])
        case "sord":
            labels = [math.exp(-abs(k - y)) for k in range(n + 1)]
            return -sum(q * math.log(each) for q, each in zip(labels, p, strict=True)) / sum(labels)
        case "binomial":
            rate = 0.1 + 0.8 * y / n
            return -sum(math.comb(n, k) * rate**k * (1 - rate) ** (n - k) * math.log(p[k]) for k in range(n + 1))
        case "emd":
            return sum((sum(p[: k + 1]) - (y <= k)) ** 2 for k in range(n + 1))
        case "cdwce":
            return -sum((k - y) ** 2 * math.log(1 - each) for k, each in enumerate(p))
    variance = sum(each * (k - mean) ** 2 for k, each in enumerate(p))
    return -math.log(p[y]) + 0.2 * (mean - y) ** 2 / 2 + 0.05 * variance


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["loss_name"])
def test_loss_and_gradient_match_the_public_libraries(case):
    logits = torch.tensor(case["logits"], requires_grad=True)
    loss = loss_of(case["loss_name"])(logits, torch.tensor(case["grades"]))
    loss.backward()
    assert_golden(loss, case["loss"], **GOLDEN["tolerance"])
    assert_golden(logits.grad, case["grad_logits"], **GOLDEN["tolerance"])


@pytest.mark.parametrize("name", [name for name in BASELINES if name != "kappa"])
@pytest.mark.parametrize("num_grades", [2, 5, 7])
def test_loss_matches_the_formula(name, num_grades):
    logits, grades = batch(name, num_grades)
    expected = [by_formula(name, z, y) for z, y in zip(logits.tolist(), grades.tolist(), strict=True)]
    assert_golden(loss_of(name)(logits, grades), sum(expected) / len(expected))


@pytest.mark.parametrize("name", SOFTMAX)
@pytest.mark.parametrize("shift", [-90, 90])
def test_a_shift_of_all_logits_changes_nothing(name, shift):
    logits, grades = batch(name, 5)
    assert_golden(loss_of(name)(logits.float() + shift, grades), loss_of(name)(logits, grades), rtol=1e-5)


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_huge_logits_stay_finite_in_any_precision(name, dtype):
    logits, grades = batch(name, 5)
    logits = (1000 * logits).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = loss_of(name)(logits, grades)
    loss.backward()
    assert loss.dtype == torch.float32 and logits.grad.isfinite().all()
    assert_golden(loss, loss_of(name)(logits.detach().double(), grades), rtol=1e-5)


@pytest.mark.parametrize("name", BASELINES)
def test_loss_and_prediction_never_read_a_value_or_leave_the_device(name, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it refuses the meta device
    method, features = build(name, Task(3, 5)).to("meta"), features_of(torch.zeros(4, 3, device="meta"))
    [loss] = method.loss(features, torch.zeros(4, dtype=torch.long, device="meta")).values()
    assert loss.is_meta and method.predict(features).probabilities.is_meta


@pytest.mark.parametrize("name", [name for name in SOFTMAX if registry()[name].method.search_space])
def test_each_setting_has_the_functions_default_and_a_range_and_reaches_the_loss(name):
    kind, (logits, grades) = registry()[name].method, batch(name, 5)
    defaults = values_of(kind.Config())
    assert defaults == loss_of(name).__wrapped__.__kwdefaults__ and defaults.keys() == kind.search_space.keys()
    for key in defaults:
        method = build(name, Task(5, 5), **{key: 3.0})
        method.head = torch.nn.Identity()
        loss = method.loss(features_of(logits), grades)[name]
        assert loss == loss_of(name)(logits, grades, **{key: 3.0}) != loss_of(name)(logits, grades)
        with pytest.raises(ValueError, match=f"{key} must be at least 0"):
            kind.Config(**{key: -1.0})


@pytest.mark.parametrize("name", SOFTMAX)
def test_the_grade_is_the_likeliest_but_for_meanvar_the_nearest_to_the_mean(name):
    method, probabilities = build(name, Task(5, 5)), f64([[0.4, 0.05, 0.05, 0.2, 0.3]])
    method.head = torch.nn.Identity()
    prediction = method.predict(features_of(probabilities.log()))
    assert prediction.grade.tolist() == [2 if name == "meanvar" else 0]
    assert_golden(prediction.score, 1.95)
    assert_golden(prediction.probabilities, probabilities)


def test_focal_is_cross_entropy_at_gamma_0_and_has_a_gradient_at_certainty():
    logits, grades = batch("focal", 5)
    assert_golden(focal_loss(logits, grades, gamma=0), ce_loss(logits, grades))
    certain = torch.tensor([[200.0, 0, 0]], requires_grad=True)
    focal_loss(certain, torch.tensor([0]), gamma=0.5).backward()
    assert certain.grad.isfinite().all()


def test_cdwce_never_penalises_the_true_grade():
    assert_golden(cdwce_loss(f64([[50, 0, 0]]), torch.tensor([0]), distance_power=0), 0)


@pytest.mark.parametrize("num_grades", [2, 5, 7])
def test_kappa_of_certain_predictions_is_one_minus_their_qwk(num_grades):
    logits, grades = batch("kappa", num_grades, size=40)
    assert_golden(kappa_loss(1e6 * logits, grades), 1 - qwk(grades, logits.argmax(dim=1), num_grades))


def test_kappa_is_1_without_a_gradient_on_a_batch_of_one_grade():
    logits = batch("kappa", 5)[0].requires_grad_()
    loss = kappa_loss(logits, torch.full((len(logits),), 3))
    loss.backward()
    assert_golden(loss, 1)
    assert_golden(logits.grad, 0)


@given(logit_lists)
def test_outputs_that_contradict_each_other_still_give_a_distribution(logits):
    prediction, exceeds = orcnn_decode(f64([logits])), f64(logits).sigmoid()
    assert (prediction.probabilities >= 0).all() and prediction.grade == (exceeds > 0.5).sum()
    assert_golden(prediction.probabilities.sum(), 1)
    assert_golden(prediction.score, exceeds.sum())
    assert_golden(prediction.probabilities @ torch.arange(len(logits) + 1).double(), prediction.score)


@given(logit_lists.map(sorted))
def test_clms_probabilities_add_up_to_the_sigmoids(logits):
    prediction = clm_decode(f64([logits]))
    assert_golden(prediction.probabilities.cumsum(dim=1)[0], [*f64(logits).sigmoid().tolist(), 1])
    assert_golden(prediction.probabilities[0, prediction.grade], prediction.probabilities.max())


def test_clm_keeps_its_gradient_far_from_the_cuts_and_stays_finite_where_they_meet():
    score = torch.tensor([[-200.0], [200.0]], requires_grad=True)
    clm_loss(torch.tensor([-1.0, 1.0]) - score, torch.tensor([1, 1])).backward()
    assert_golden(score.grad, [[-0.5], [0.5]], rtol=1e-5)
    met = torch.zeros(1, 2, requires_grad=True)
    loss = clm_loss(met, torch.tensor([1]))
    loss.backward()
    assert loss.isfinite() and met.grad.isfinite().all()


def test_clms_cuts_are_in_order_whatever_it_learns():
    method = Clm(Task(3, 7))
    method.bias.data = torch.tensor([2.0, -1, 0.5, -3, 0, 1])
    assert method.logits(features_of(torch.zeros(1, 3))).tolist() == [[2, 3, 3.25, 12.25, 12.25, 13.25]]


@pytest.mark.parametrize("name", ["coral", "clm"])
@pytest.mark.parametrize(
    ("counts", "shares"),
    [((50, 10, 30, 10), [0.5, 0.1, 0.3, 0.1]), ((0, 8, 0, 0), [1 / 11, 8 / 11, 1 / 11, 1 / 11]), ((), [0.25] * 4)],
    ids=["known", "missing grades", "unknown"],
)
def test_the_cuts_start_at_the_training_shares(name, counts, shares):
    method = build(name, Task(3, 4, grade_counts=counts))
    assert_golden(method.predict(features_of(torch.zeros(1, 3))).probabilities[0], shares, rtol=1e-5)


def test_a_subclass_of_a_baseline_finds_the_loss_under_the_baselines_name():
    mine = type("Mine", (CrossEntropy,), {"name": "mine"})(Task(dim=4, num_grades=5))
    assert list(mine.loss(Features(torch.zeros(2, 4), torch.arange(2)), torch.tensor([0, 3]))) == ["ce"]
