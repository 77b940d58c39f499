from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drbench.core.fits import choose_epoch, pareto_front

tenths = st.integers(0, 10).map(lambda n: Fraction(n, 10))
curves = st.lists(st.tuples(tenths, tenths), min_size=1, max_size=12).map(lambda rows: list(zip(*rows, strict=True)))


def floats(series):
    return [float(value) for value in series]


def test_the_three_rules_can_disagree():
    kappas, f1s = [0.80, 0.90, 0.88, 0.81], [0.60, 0.55, 0.50, 0.40]
    assert [choose_epoch(kappas, [0.62, *f1s[1:]], rule) for rule in ("paper", "code", "last")] == [2, 1, 4]


@given(curves)
def test_the_rules_follow_their_definitions_in_exact_arithmetic(curve):
    def scaled(series):
        return [(value - min(series)) / (max(series) - min(series) or 1) for value in series]

    kappas, f1s = curve
    merits = {
        "paper": [q + f for q, f in zip(scaled(kappas), scaled(f1s), strict=True)],
        "code": [(q + 1) / 2 + f for q, f in zip(kappas, f1s, strict=True)],
    }
    for rule, merit in merits.items():
        assert choose_epoch(floats(kappas), floats(f1s), rule) == merit.index(max(merit)) + 1


@given(curves, st.sampled_from(["paper", "code"]))
def test_the_chosen_epoch_never_left_the_front_so_its_weights_were_kept(curve, rule):
    kappas, f1s = map(floats, curve)
    chosen = choose_epoch(kappas, f1s, rule)
    assert all(chosen in pareto_front(kappas[:seen], f1s[:seen]) for seen in range(chosen, len(kappas) + 1))


def test_the_front_drops_beaten_epochs_and_repeats():
    assert pareto_front([0.5, 0.7, 0.7, 0.6, 0.4], [0.5, 0.3, 0.3, 0.2, 0.6]) == [1, 2, 5]


def test_an_unknown_rule_is_refused():
    with pytest.raises(ValueError, match="best"):
        choose_epoch([1], [1], "best")
