"""The protocols `dg` and `esdg`."""

import shutil

import numpy as np
import pytest

from drbench import api
from drbench.errors import InputError
from drbench.launch.costs import Workload
from drbench.launch.devices import Slot
from drbench.plan.checks import warnings_for
from drbench.training.caches import ImageFeed, PrefixFeed, Stacked
from drbench.training.trainer import Trainer
from drbench.training.worker import work
from drbench_datasets.cards import Card, Entry
from drbench_datasets.prepare import generate
from drbench_datasets.protocols import GDRBENCH_DOMAINS
from drbench_datasets.root import Root
from support import FROZEN, grid_of, made_up_spec, plan, predictions, train_here

THREE = "aptos,ddr,messidor"


def owners(names):
    return {name.partition("/")[0].lower() for name in names}


@pytest.mark.parametrize("settings", [FROZEN, ("trainable_blocks=all",)], ids=["frozen", "all"])
@pytest.mark.parametrize("protocol", ["dg", "esdg"])
def test_no_target_image_trains_or_selects_and_a_target_has_all_its_images(places, monkeypatch, protocol, settings):
    trained, train_epoch = [], Trainer.train_epoch

    def watched_epoch(trainer, *arguments):
        with monkeypatch.context() as patch:
            for kind in (ImageFeed, PrefixFeed):
                patch.setattr(kind, "batches", lambda *a, usual=kind.batches: trained.extend(a[1]) or usual(*a))
            return train_epoch(trainer, *arguments)

    monkeypatch.setattr(Trainer, "train_epoch", watched_epoch)
    [run, *_] = plan(places, "mse", *settings, datasets=THREE, protocol=protocol)
    assert work(run.folder, "cpu") == 0
    sources, targets = ({"ddr", "messidor"}, {"aptos"})[:: 1 if protocol == "dg" else -1]
    stored, names = predictions(run.folder), [run.dataset.samples[index].name for index in set(trained)]
    assert owners(names) == owners(stored["select_image"]) == set(stored["select_dataset"]) == sources
    assert len(names) == 40 * len(sources) and all("/train-" in name for name in names)
    assert all("/crossval-" in name for name in stored["select_image"])
    assert owners(stored["image"]) == set(stored["dataset"]) == targets
    assert len(set(stored["image"])) == len(set(stored["group"])) == 55 * len(targets)


def test_the_protocols_share_each_datasets_caches_and_can_be_tuned(places):
    train_here(places, "mse", *FROZEN, datasets=THREE)
    for protocol in ("dg", "esdg"):
        runs = plan(places, "mse", *FROZEN, datasets=THREE, protocol=protocol, tune=2)
        assert not any(task.missing_caches(Slot(None, 1)) for task in Workload(runs).tasks())
        assert work(runs[1].folder, "cpu") == 0 and len(runs[1].folder.fits()) == 2


def test_a_target_is_predicted_from_its_own_pictures(places):
    [_, folder, _] = train_here(places, "mse", "trainable_blocks=1", datasets=THREE, protocol="esdg")
    stored, model = predictions(folder), api.load_run(folder.run_id, places.store.path)
    found = model.predict([places.root.images / name for name in stored["image"]], crop=False)
    np.testing.assert_allclose(found["score"], stored["score"][folder.chosen().epoch - 1], atol=1e-4)


def test_stacked_caches_keep_each_images_views_together():
    first, second = np.array([10, 11, 110, 111]), np.array([20, 21, 22, 120, 121, 122])
    stacked = Stacked([first, second], [2, 3])
    assert stacked[:].tolist() == [10, 11, 20, 21, 22, 110, 111, 120, 121, 122]
    assert stacked[np.array([9, 0, 5])].tolist() == [122, 10, 110]


def test_ids_follow_the_set_of_datasets_and_not_their_order(places):
    def ids(datasets):
        return {run.spec.dataset: run.spec.run_id for run in plan(places, datasets=datasets, protocol="dg")}

    assert ids(THREE) == ids("messidor,aptos,ddr") and ids(THREE)["aptos"] != ids("aptos,ddr")["aptos"]
    assert "others" not in made_up_spec().to_dict()


def test_gdrbench_names_six_and_under_esdg_adds_the_targets_that_are_present(tmp_path):
    generate(root := Root(tmp_path), "ddr", train=5, crossval=5)
    dg, esdg = (grid_of("mse", "gdrbench", seeds="0", protocol=each, root=root).runs for each in ("dg", "esdg"))
    assert tuple(run.dataset for run in dg) == tuple(run.dataset for run in esdg) == GDRBENCH_DOMAINS
    assert all(set(ours.others) == {*theirs.others, "ddr"} for ours, theirs in zip(esdg, dg, strict=True))


def test_one_dataset_and_different_scales_are_refused(places):
    with pytest.raises(InputError, match="Name two or more"):
        plan(places, protocol="dg")
    places.root.register(
        Card("three", "Three", num_grades=3), [Entry("x.png", 0, each) for each in ("train", "crossval")]
    )
    with pytest.raises(InputError, match="aptos has 5, three has 3"):
        plan(places, datasets="aptos,three", protocol="esdg")


def test_images_that_a_source_and_a_target_share_are_named(places):
    shutil.copy(places.root.images / "DDR/nodr/train-00000.png", places.root.images / "APTOS/nodr")
    runs = plan(places, datasets=THREE, protocol="dg")
    [warning] = warnings_for(runs)
    assert warning.startswith("APTOS and DDR have images in common: 1.")
    assert [warning in run.spec.description.data_warnings for run in runs] == [True, True, False]
