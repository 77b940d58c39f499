from dataclasses import replace

import numpy as np
import pytest

from drbench.errors import InputError
from drbench.metrics import macro_f1, qwk
from drbench.plan.study import read_study
from drbench.report.subgroups import subgroup_table
from drbench.report.table import DASH
from drbench.report.verdicts import judge
from drbench.results.folder import Job
from drbench.results.store import Store
from drbench_datasets.cards import Card, Entry
from drbench_datasets.root import Root
from support import command, made_up_spec, store_predictions

IMAGES = 240
TRUTH = np.random.default_rng(0).integers(5, size=IMAGES)
IS_OLD = np.arange(IMAGES) < 120
CAMERAS = np.where(IS_OLD, "old", "new-2000")


def names(dataset):
    return [f"{dataset}/{n}.png" for n in range(IMAGES)]


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "results")


@pytest.fixture
def root(tmp_path):
    root = Root(tmp_path / "data")
    for name in ("aptos", "ddr"):
        root.register(Card(name, name), [Entry(image, 0, "train") for image in names(name)])
    keep(root, CAMERAS)
    return root


def keep(root, values, dataset="aptos"):
    root.add_columns(dataset, {"camera": {k: str(v) for k, v in zip(names(dataset), values, strict=True) if v}})


def run(store, root, seed=0, dataset="aptos", *, copies=1, spec=None, **arrays):
    """Its grades. It is worse on the old camera, and each patient has `copies` images with the same error."""
    first = np.arange(IMAGES) // copies * copies
    errors = np.random.default_rng(seed).normal(size=IMAGES)[first] * np.where(IS_OLD, 1.5, 0.4)
    spec, scores = spec or made_up_spec("mse", dataset, seed), (TRUTH[first] + errors)[None]
    folder = store_predictions(store, spec, TRUTH[first], scores, [f"p{n}" for n in first])
    np.savez(folder.predictions_file, **{**np.load(folder.predictions_file), "image": names(dataset), **arrays})
    folder.enqueue(spec, Job(str(root.path), "cache", {}, True))
    return scores[0].round().clip(0, 4).astype(int)


def sections(store, by="Camera", **options):
    """The first row of each section, by its heading and then by column."""
    [verdicts] = judge(read_study(None, results=store.path, by=by, **options))[1]
    table = subgroup_table(verdicts.comparison, by)
    headings = [column.name for column in table.columns]
    return {each.heading: dict(zip(headings, each.rows[0].entries, strict=True)) for each in table.sections}


def test_each_value_gets_the_metrics_of_its_own_images_and_a_real_gap_shows(store, root):
    grades = [run(store, root, seed) for seed in range(3)]
    new, old = sections(store).values()
    for row, rows in ((new, ~IS_OLD), (old, IS_OLD)):
        for name, metric in (("QWK", qwk), ("F1", macro_f1)):
            found = row[name].numbers
            assert found[""] == pytest.approx(100 * np.mean([metric(TRUTH[rows], each[rows]) for each in grades]))
            assert found["low"] < found[""] < found["high"]
    gap = old["QWK minus the rest"].numbers
    assert gap[""] == pytest.approx(old["QWK"].numbers[""] - new["QWK"].numbers[""]) and gap["high"] < 0


def test_patients_are_resampled_whole(root, tmp_path):
    widths = []
    for copies in (1, 6):
        run(store := Store(tmp_path / str(copies)), root, copies=copies)
        found = sections(store)["APTOS: Camera = old"]
        assert found["Patients"].text == str(120 // copies)
        widths.append(found["QWK"].numbers["high"] - found["QWK"].numbers["low"])
    assert widths[1] > 1.7 * widths[0]


def test_empty_cells_small_groups_and_left_out_images(store, root):
    values = np.where(np.arange(IMAGES) < 40, "", "10").astype(object)
    values[40:45], values[45:][TRUTH[45:] == 0] = "9", "100"
    keep(root, values)
    run(store, root, 0, seen=np.arange(IMAGES) < 7)
    run(store, root, 1)
    found = sections(store)
    assert list(found) == [*(f"APTOS: Camera = {n}" for n in (9, 10, 100)), "APTOS: no Camera"]
    few, _, one_grade, empty = found.values()
    assert list(few["QWK"].numbers) == [""] and one_grade["QWK"] is DASH and empty["Images"].text == "33"
    assert sections(store, as_published=True)["APTOS: no Camera"]["Images"].text == "40"


def test_a_dataset_without_the_column_says_so_and_bad_columns_are_refused(store, root, tmp_path):
    run(store, root), run(store, root, dataset="ddr")
    assert "has a value" in sections(store)["DDR: not split"]["Images"].text
    with pytest.raises(InputError, match=r"'lens'.*camera.*bench data columns"):
        sections(store, "lens")
    moved = Root(root.path.rename(tmp_path / "moved"))
    with pytest.raises(InputError, match="--data"):
        sections(store)
    keep(moved, range(1, IMAGES + 1), "ddr")
    with pytest.raises(InputError, match="240 in DDR"):
        sections(store, data=moved.path)


@pytest.mark.parametrize(("protocol", "own", "other"), [("dg", "aptos", "ddr"), ("esdg", "ddr", "aptos")])
def test_across_datasets_the_column_is_the_targets(store, root, protocol, own, other):
    spec = made_up_spec("mse", own, protocol=protocol, others=[other])
    spec = replace(spec, description=replace(spec.description, other_titles=[other]))
    run(store, root, spec=spec, dataset="aptos")
    assert [each["Images"].text for each in sections(store).values()] == ["120", "120"]


def test_a_pack_holds_no_column_and_its_runs_are_not_split(store, root, tmp_path):
    run(store, root)
    command("report", "--results", store.path, "--by", "camera", "--out", tmp_path / "out", "--no-umap")
    assert "camera = new-2000" in (tmp_path / "out/tables/subgroups-paper.csv").read_text()
    command("pack", "--results", store.path, "--out", tmp_path / "pack")
    command("unpack", tmp_path / "pack", "--results", (unpacked := Store(tmp_path / "unpacked")).path)
    assert not any(b"new-2000" in file.read_bytes() for file in unpacked.path.rglob("*") if file.is_file())
    with pytest.raises(InputError, match="pack"):
        sections(unpacked)
    run(unpacked, root, dataset="ddr")
    assert "no named predictions" in sections(unpacked)["APTOS: not split"]["Images"].text


def test_a_resample_that_lacks_a_whole_group_is_dropped(store, root, monkeypatch):
    monkeypatch.setattr("drbench.report.subgroups.FEWEST_PATIENTS", 1)  # a third of the resamples lack one patient
    run(store, root, grade=TRUTH[None].astype(np.int16), group=np.arange(IMAGES) // 12)
    keep(root, np.where(np.arange(IMAGES) < 12, "rare", "usual"))
    rare = sections(store)["APTOS: Camera = rare"]
    assert rare["QWK"].numbers == rare["F1"].numbers == pytest.approx({"": 100, "low": 100, "high": 100})
