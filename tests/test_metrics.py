import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score, f1_score

from drbench.metrics import macro_f1, qwk


@given(st.integers(2, 7).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.tuples(*[st.integers(0, n - 1)] * 2)))))
def test_metrics_agree_with_scikit_learn(drawn):
    num_grades, pairs = drawn
    assume(len({grade for pair in pairs for grade in pair}) > 1)
    truth, guess = zip(*pairs, strict=True)
    kappa = cohen_kappa_score(truth, guess, labels=range(num_grades), weights="quadratic")
    assert qwk(truth, guess, num_grades) == pytest.approx(kappa)
    assert macro_f1(truth, guess, num_grades) == pytest.approx(f1_score(truth, guess, average="macro"))


def test_an_absent_inner_grade_keeps_its_place_on_the_scale():
    assert qwk([0, 1, 2, 4], [0, 1, 4, 2]) == pytest.approx(0.543, abs=5e-4)


def test_one_grade_throughout_shows_no_agreement_beyond_chance():
    assert qwk([2, 2], [2, 2]) == 0


@pytest.mark.parametrize("guess", [[0, 5], [0, -1], [0, 1.5], [0, float("nan")], [0], []])
def test_anything_but_grades_of_the_scale_is_refused(guess):
    with pytest.raises(ValueError, match=r"not a grade|one length"):
        qwk([0, 1], guess)
