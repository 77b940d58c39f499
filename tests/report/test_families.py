"""Which rows are tested against which, and what the report says of them."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from drbench.errors import InputError
from drbench.plan.study import read_study
from drbench.report.differences import verdict_tables, with_marks
from drbench.report.effects import effects_of, effects_table
from drbench.report.findings import answer, largest_effects, leaders, warnings_of
from drbench.report.formats import latex_table, markdown
from drbench.report.frames import comparisons_frame, pairs_frame, settings_frame
from drbench.report.measures import recall
from drbench.report.paper import table_1
from drbench.report.ranks import ranking
from drbench.report.verdicts import judge
from support import made_up_spec, report_on, request, store_predictions

TRUTH = np.random.default_rng(0).choice(5, 400, p=[0.4, 0.15, 0.25, 0.1, 0.1])
ERRORS = np.random.default_rng(1).normal(size=400)


def add_row(store, method, noise, *, seeds=range(3), shrink=1.0, imported=False, swept=(), **fields):
    """Rows with the same noise have the same scores, but for `shrink`, which only a decoder can undo."""
    for seed in seeds:
        spec = made_up_spec(method, seed=seed, **fields)
        spec = replace(spec, description=replace(spec.description, imported=imported))
        own = np.random.default_rng([seed, round(1000 * noise)]).normal(size=(1, len(TRUTH)))
        store_predictions(store, spec, TRUTH, shrink * (TRUTH + noise * (ERRORS + 0.1 * own)))
        request(store, spec, swept)


def verdicts_of(store, **options):
    return judge(read_study(results=store.path, **options))[1][0]


def overall(frame, metric="qwk"):
    return frame[(frame.dataset == "all") & (frame.metric == metric)]


def table(verdicts, kind):
    return next(each for each in verdict_tables(verdicts) if each.name == f"{kind}-paper")


def test_a_lead_that_comes_from_the_decoder_vanishes_with_the_same_one(store):
    add_row(store, "mse", 0.6, shrink=0.5)
    add_row(store, "corn", 0.6)
    verdicts = verdicts_of(store)
    frame = comparisons_frame([verdicts]).query("dataset == 'all'").set_index("metric")
    assert frame.verdict.to_dict() == dict.fromkeys(("qwk", "f1", "mae", "accuracy"), "better")
    assert frame.difference["mae"] < 0 < frame.difference["accuracy"]
    assert (frame[["shared_difference", "shared_low", "shared_high"]] == 0).all(axis=None)
    assert set(frame.shared_verdict) == {"equivalent"}
    [row] = leaders(verdicts).rows
    leader, peers, lead, left = row.entries
    assert (row.label, leader.text[:5], peers.text) == ("APTOS", "CORN†", "none") and lead.text in answer(verdicts)[0]
    assert lead.numbers[""] == pytest.approx(100 * frame.difference["qwk"]) and lead.aside == "better"
    assert left.plain == "+0.0 [+0.0, +0.0] (equivalent)"
    assert "same decoder" not in markdown(table(verdicts_of(store, decode="rescaled"), "differences"))


def test_every_pair_is_tested_once_and_the_ranks_follow(store):
    for method, noise in {"mse": 1.5, "corn": 0.8, "gol": 0.801, "dodr": 0.3}.items():
        add_row(store, method, noise)
    verdicts = verdicts_of(store, method="gol")
    pairs, against_mse = overall(pairs_frame([verdicts])), overall(comparisons_frame([verdicts]))
    assert len({frozenset(pair) for pair in zip(pairs.method, pairs.baseline, strict=True)}) == len(pairs) == 6
    assert list(pairs.query("baseline == 'mse'").low) == list(against_mse.low) and list(pairs) == list(against_mse)
    assert (set(pairs.family_size), set(against_mse.family_size)) == ({6}, {3})
    found = {row.method: (each.interval, each.groups) for row, each in ranking(verdicts, "qwk").items()}
    assert found == {"dodr": ((1, 1), "a"), "corn": ((2, 3), "b"), "gol": ((2, 3), "b"), "mse": ((4, 4), "c")}
    assert leaders(verdicts).rows[0].entries[1].text == "none"
    rivals = {row.label: row.entries[0] for row in table(verdicts, "rivals").sections[0].rows}
    assert list(rivals) == ["MSE†", "CORN†", "D-ODR†"] and rivals["D-ODR†"].text.endswith("↓")
    assert rivals["MSE†"].numbers[""] == pytest.approx(100 * against_mse.set_index("method").difference["gol"])
    marked = with_marks(table_1(verdicts.comparison), verdicts)
    assert [row.entries[0].text.endswith("↑") for row in marked.rows] == [False, True, True, True]
    assert r"$\uparrow$" in latex_table(marked) and "U+" not in latex_table(table(verdicts, "differences"))


def test_each_value_is_tested_against_the_default_and_the_methods_within_it(store, tmp_path):
    for method, noise in {"mse": 1.2, "corn": 0.8}.items():
        add_row(store, method, noise)
        add_row(store, method, noise / 2, overrides={"batch_size": 32}, swept=["batch_size"])
    verdicts = verdicts_of(store)
    found = overall(settings_frame([verdicts]))
    assert found[["method", "baseline", "setting", "value", "against", "verdict"]].to_numpy().tolist() == [
        ["mse", "mse", "batch_size", "32", "128", "better"],
        ["corn", "corn", "batch_size", "32", "128", "better"],
        ["corn", "mse", "batch_size", "32", "32", "better"],
        ["corn", "mse", "batch_size", "128", "128", "better"],
    ]
    assert (
        set(found.unequal_settings) == {""}
        and table(verdicts, "settings").rows[0].label == "MSE†, batch_size=32 vs 128"
    )
    report_on(store, tmp_path)
    assert len(pd.read_csv(tmp_path / "settings.csv")) == 4 * 4 * 2


def test_any_row_can_be_the_baseline(store):
    add_row(store, "mse", 1.0)
    add_row(store, "mse", 0.5, overrides={"batch_size": 32}, swept=["batch_size"])
    add_row(store, "corn", 0.7, backbone="retfound")

    def tested(baseline):
        frame = overall(comparisons_frame([verdicts_of(store, baseline=baseline)]))
        return frame[["method", "baseline_backbone", "baseline_overrides", "verdict"]].to_numpy().tolist()

    assert tested("MSE") == []
    assert tested("mse@vit-b16") == tested("mse,batch_size=128") == [["corn", "vit-b16", "", "better"]]
    assert tested("mse, batch_size=32.0") == [[name, "vit-b16", "batch_size=32", "worse"] for name in ("mse", "corn")]
    assert "backbone=retfound against vit-b16" in " ".join(warnings_of(verdicts_of(store, baseline="mse@vit-b16")))
    for option, text in [("baseline", "mse@retfound"), ("baseline", "mse,batch_size"), ("method", "mse,k=3")]:
        with pytest.raises(InputError, match=f"--{option}.*mse@vit-b16,batch_size=32"):
            verdicts_of(store, **{option: text})
    with pytest.raises(InputError, match="mine"):
        verdicts_of(store, method="mine")


def test_imported_files_are_paired_on_the_images_and_not_on_the_seeds(store):
    add_row(store, "mse", 1.0, seeds=[7, 8, 9])
    add_row(store, "lone", 0.5, seeds=[0], imported=True, backbone="unknown")
    add_row(store, "several", 0.5, imported=True, backbone="theirs")
    verdicts = verdicts_of(store)
    found = overall(comparisons_frame([verdicts])).set_index("method")
    assert set(found.verdict) == {"better"} and set(found.unequal_settings) == {""}
    assert found.images_only.to_dict() == {"lone": True, "several": False}
    assert found.half_width_seeds["lone"] == 0 < found.half_width_seeds["several"]
    [note] = [each for each in warnings_of(verdicts) if "not of its method" in each]
    assert "LONE" in note and "SEVERAL" not in note
    assert len(verdicts_of(store, baseline="lone").contrasts) == 2


def test_an_interval_that_excludes_zero_beside_cannot_tell_gets_its_reason(store):
    add_row(store, "mse", 0.8)
    for number, noise in enumerate(np.linspace(0.7, 0.79, 10)):
        add_row(store, f"m{number}", noise)
    verdicts = verdicts_of(store)
    unsure = overall(comparisons_frame([verdicts])).query("verdict == 'cannot tell'")
    lost = (unsure.low > 0).sum()
    assert 0 < lost < len(unsure) and (unsure.detectable > unsure.difference.abs()).all()
    asides = [row.entries[2].aside for row in table(verdicts, "differences").rows]
    assert sum("correction" in each for each in asides) == lost
    assert sum("detects" in each for each in asides) == len(unsure)


def test_the_leader_has_several_seeds_and_names_those_that_cannot_be_told_from_it(store):
    for method, noise in {"mse": 1.5, "corn": 0.5, "gol": 0.501}.items():
        add_row(store, method, noise)
    add_row(store, "lucky", 0.1, seeds=[0])
    verdicts = verdicts_of(store)
    leader, peers, *_ = leaders(verdicts).rows[0].entries
    assert {leader.text.split(",")[0], *peers.text.split(" and ")} == {"CORN†", "GOL†", "LUCKY†"}
    assert "LUCKY" not in leader.text + answer(verdicts)[0] and "several seeds" in answer(verdicts)[0]


def test_the_effects_are_ranked_by_size_and_each_has_its_own_cause(store):
    for method, noise in {"mse": 0.8, "corn": 0.7, "gol": 0.9}.items():
        add_row(store, method, noise, shrink=0.8)
    assert effects_of(verdicts_of(store, decode="rescaled")) == []  # the loss alone
    for method, noise in {"mse": 0.8, "corn": 0.7}.items():
        add_row(store, method, 3 * noise, shrink=0.8, overrides={"batch_size": 32}, swept=["batch_size"])
        add_row(store, method, noise, shrink=0.8, backbone="retfound")
    verdicts = verdicts_of(store)
    found = {each.label.split(":")[0]: each for each in effects_of(verdicts)}
    sizes = {name: each.judgements["qwk"].difference.estimate for name, each in found.items()}
    assert list(sizes) == sorted(sizes, key=lambda name: -abs(sizes[name])) and len(sizes) == 4
    swept = overall(settings_frame([verdicts])).query("method == baseline")
    assert sizes["batch_size"] == pytest.approx(swept.difference.mean()) and sizes["Backbone"] == 0
    corn = overall(comparisons_frame([verdicts])).query("method == 'corn' and backbone == 'vit-b16'")
    assert sizes["Loss"] == pytest.approx(corn.shared_difference.item()) and "CORN" in found["Loss"].label
    rows = [cell for cell in verdicts.comparison.main_cells if cell.row.backbone == "vit-b16"]
    shared = verdicts_of(store, decode="rescaled").comparison.cells
    gains = [shared[cell.row, "aptos"].mean("qwk") - cell.mean("qwk") for cell in rows]
    assert sizes["Decoder"] == pytest.approx(np.mean(gains))
    words = [found[name].judgements["qwk"].verdict for name in ("batch_size", "Backbone")]
    assert words == ["worse", "equivalent"] and found["Loss"].judgements["qwk"].tests == 5
    assert "\nChange & " in latex_table(effects_table(verdicts.comparison, list(found.values())))


def test_the_largest_effects_name_only_the_datasets_that_each_was_measured_on(store):
    def sentence():
        verdicts = verdicts_of(store, decode="rescaled")
        return largest_effects(verdicts.comparison, effects_of(verdicts))[0]

    add_row(store, "mse", 0.8)
    for size in (16, 32):
        add_row(store, "mse", size / 10, overrides={"batch_size": size}, swept=["batch_size"])
    assert sentence().startswith("What changes QWK most, on APTOS? batch_size: 32")
    add_row(store, "mse", 0.8, dataset="idrid")
    add_row(store, "corn", 0.7, dataset="idrid")
    assert sentence().startswith("What changes QWK most? ")
    assert re.findall(r"\(on (\w+)", sentence()) == ["APTOS", "APTOS", "IDRiD"]


def test_where_most_rows_are_not_reread_their_numbers_are_marked_and_their_verdicts_are_not(store):
    for method in ("mse", "corn"):
        add_row(store, method, 0.8)
    for folder in store.folders():
        np.savez(folder.predictions_file, **folder.predictions("truth", "patient", "grade", "score"))
    for method in ("mse", "gol"):
        add_row(store, method, 0.8, dataset="idrid")
    verdicts = verdicts_of(store)
    assert [row.label for row in table(verdicts, "differences").rows] == ["CORN† vs MSE†", "GOL† vs MSE†"]
    marked = ["MSE† (not re-read)", "CORN† (not re-read)"]
    assert [row.label for row in table_1(verdicts.comparison).as_shown[0].rows] == [*marked, "GOL†"]
    assert [row.label for row in recall(verdicts.comparison).rows] == [*marked, "MSE†", "GOL†"]


def test_the_ordinal_losses_are_tested_against_cross_entropy_and_so_is_their_lead_with_fewer_labels(store):
    for method, noises in {"mse": (0.8, 0.9), "corn": (0.7, 0.9), "ce": (0.8, 1.6), "focal": (0.8, 3.0)}.items():
        add_row(store, method, noises[0])
        add_row(store, method, noises[1], overrides={"train_fraction": 0.25}, swept=["train_fraction"])
    verdicts, by_ce = verdicts_of(store), verdicts_of(store, baseline="ce")
    ours, theirs = (
        {e.row: e.judgements[None, "qwk"].p for e in own} for own in (verdicts.against_unordered, by_ce.contrasts)
    )
    assert ours == theirs and len(ours) == 3 and by_ce.against_unordered == []
    assert "CORN† vs CE†" in markdown(next(each for each in verdict_tables(verdicts) if each.name == "order-paper"))

    [found] = (each.judgements["qwk"] for each in effects_of(verdicts) if each.label.startswith("Ordinal"))
    losses = overall(settings_frame([verdicts])).query("method == baseline").set_index("method").shared_difference
    assert found.difference.estimate == pytest.approx(losses[["mse", "corn"]].mean() - losses["ce"])
    assert found.verdict == "better"
