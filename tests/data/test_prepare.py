import csv
import hashlib
import os
from dataclasses import replace

import numpy as np
import pytest

from drbench_datasets import prepare as preparing
from drbench_datasets.cards import CARDS
from drbench_datasets.crop import crop_file
from drbench_datasets.dataset import audit, departures_of, load_dataset, scan_dataset
from drbench_datasets.errors import DataError
from drbench_datasets.fundus import UNCHECKED
from drbench_datasets.images import decode, save
from drbench_datasets.prepare import generate, prepare
from drbench_datasets.root import Root
from support import REAL_DATA, command, needs_real_data, photograph, serving, snapshot

IDRID = "B. Disease Grading/1. Original Images"
# For each dataset: a training and a validation line with the publisher's file for each, then namesakes to be ignored.
LAYOUTS = {
    "aptos": ("nodr/000c.png", "train_images/000c.png", "pdr/0016.png", "train_images/0016.png"),
    "messidor": ("nodr/IM000087.JPG", "IMAGES/im000087.jpg", "pdr/2005_PP.png", "IMAGES/2005_PP.tif", "._2005_PP.tif"),
    "deepdr": (
        *("nodr/1_l1.jpg", "regular_fundus_images/regular-fundus-training/Images/1/1_l1.jpg"),
        *("pdr/347_r1.jpg", "regular_fundus_images/Online-Challenge1&2-Evaluation/Images/347/347_r1.jpg"),
        "ultra-widefield_images/ultra-widefield-training/Images/1/1_l1.jpg",
    ),
    "ddr": (
        *("nodr/007-0004-000.jpg", "DR_grading/train/007-0004-000.jpg", "pdr/2017.jpg", "DR_grading/test/2017.jpg"),
        "lesion_segmentation/train/label/EX/007-0004-000.tif",
    ),
    "idrid": (
        *("nodr/IDRiD_005_train.jpg", f"{IDRID}/a. Training Set/IDRiD_005.jpg"),
        *("pdr/IDRiD_005.jpg", f"{IDRID}/b. Testing Set/IDRiD_005.jpg"),
        "C. Localization/1. Original Images/a. Training Set/IDRiD_005.jpg",
    ),
    "fgadr": (
        *(
            "nodr/0000_1.png",
            "Seg-set/Original_Images/0000_1.png",
            "pdr/0001_2.png",
            "Seg-set/Original_Images/0001_2.png",
        ),
        "Seg-set/HardExudate_Masks/0000_1.png",
    ),
    "rldr": ("nodr/73_right.jpg", "images_896x896/73_right.jpg", "pdr/31_left.jpg", "images_896x896/31_left.jpg"),
    "eyepacs": ("Images/10_left.jpeg", "train/10_left.jpeg", "Images/1_left.jpeg", "test/1_left.jpeg"),
}


@pytest.fixture
def root(tmp_path):
    return Root(tmp_path / "data")


def publish(tmp_path, name):
    train, train_file, crossval, crossval_file, *namesakes = LAYOUTS[name]
    (tmp_path / "splits").mkdir(exist_ok=True)
    (tmp_path / f"splits/{name.upper()}_train.txt").write_text(f"{name.upper()}/{train} 0\n")
    (tmp_path / f"splits/{name.upper()}_crossval.txt").write_text(f"{name.upper()}/{crossval} 4\n")
    files = [train_file, crossval_file, *namesakes]
    return [photograph(tmp_path / "source" / file, seed) for seed, file in enumerate(files)][:2]


def run(tmp_path, root, name, **options):
    return prepare(CARDS[name], tmp_path / "source", tmp_path / "splits", root, **options)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_publishers_layout_gives_the_right_cropped_images(tmp_path, root, name):
    sources = publish(tmp_path, name)
    before = snapshot(tmp_path / "source")
    prepared = run(tmp_path, root, name)
    samples = load_dataset(root, name, tmp_path / "cache").samples
    assert [(sample.split, sample.grade) for sample in samples] == [("train", 0), ("crossval", 4)]
    for sample, source in zip(samples, sources, strict=True):
        assert np.abs(decode(sample.path).astype(int) - crop_file(source).pixels).mean() < 1
    assert "train split has 1 images" in prepared.warnings[0] and "the official one has" in prepared.warnings[0]
    assert (root.path / f"contact-sheets/{name}.jpg").exists() and snapshot(tmp_path / "source") == before


@pytest.mark.parametrize(("name", "folder"), [("deepdr", "DeepDR"), ("idrid", "IDRiD"), ("rldr", "RLDR")])
def test_the_bundles_images_are_copied_unchanged(tmp_path, root, name, folder):
    listed = LAYOUTS[name][0:3:2]
    cropped = [crop_file(source).pixels for source in publish(tmp_path, name)]
    for pixels, file in zip(cropped, listed, strict=True):
        save(pixels, tmp_path / f"bundle/images/{folder}/{file}")
        save(255 - pixels, tmp_path / f"bundle/masks/{folder}/{file}")
        save(pixels // 2, tmp_path / f"bundle/images/EYEPACS/{file}")
    prepare(CARDS[name], tmp_path / "bundle", tmp_path / "splits", root)
    for file in listed:
        assert (root.images / name.upper() / file).read_bytes() == (
            tmp_path / "bundle/images" / folder / file
        ).read_bytes()


def test_deepdrid_is_taken_under_the_publishers_names_and_keeps_its_quality(tmp_path, root):
    first, _ = publish(tmp_path, "deepdr")
    (tmp_path / "splits/DEEPDR_train.txt").write_text("DEEPDR/nodr/164_l3.jpg 0\n")
    first = first.rename(first.with_stem("164_l1"))
    (tmp_path / "source/train.csv").write_text("image_id,Overall quality\n164_l1,0\n347_r1,1\n")
    (tmp_path / "source/test.csv").write_text("image_id,img_path\n347_r1,a\n")
    run(tmp_path, root, "deepdr")
    assert np.abs(decode(root.images / "DEEPDR/nodr/164_l3.jpg").astype(int) - crop_file(first).pixels).mean() < 1
    assert root.columns("deepdr") == {"Overall quality": {"DEEPDR/nodr/164_l3.jpg": "0", "DEEPDR/pdr/347_r1.jpg": "1"}}


def test_it_resumes_and_redoes_only_what_is_not_whole(tmp_path, root):
    _, second = publish(tmp_path, "aptos")
    whole = second.read_bytes()
    second.write_bytes(whole[:900])
    with pytest.raises(DataError, match=r"APTOS_crossval.txt, line 1: .*0016.png cannot be decoded"):
        run(tmp_path, root, "aptos")
    assert not root.has("aptos")
    second.write_bytes(whole)
    first = root.images / "APTOS/nodr/000c.png"
    written = first.stat().st_mtime_ns
    assert (
        "1 images were there already" in run(tmp_path, root, "aptos").notes[-1] and first.stat().st_mtime_ns == written
    )
    first.write_bytes(first.read_bytes()[:900])
    run(tmp_path, root, "aptos")
    assert decode(first).shape == (512, 512, 3)


def test_missing_and_ambiguous_images_are_refused_before_any_work(tmp_path, root):
    first, _ = publish(tmp_path, "aptos")
    first.unlink()
    photograph(tmp_path / "source/other/0016.png", 9)
    with pytest.raises(DataError, match=r"(?s)train.txt, line 1: there is no image 000c.*line 1: 0016 could mean"):
        run(tmp_path, root, "aptos")
    assert not root.path.exists()


@pytest.mark.parametrize("name", ["aptos", "retinamnist"])
def test_real_images_never_join_synthetic_ones(tmp_path, root, name):
    generate(root, name, train=1, crossval=1)
    flags = ("--from", tmp_path, "--splits", tmp_path, "--data", root.path)
    assert "holds a synthetic" in command("data", "prepare", name, *flags, status=2)


def test_split_lists_are_downloaded_once_and_checked(tmp_path, monkeypatch):
    publish(tmp_path, "aptos")
    lists = {split: tmp_path / f"splits/APTOS_{split}.txt" for split in ("train", "crossval")}
    card = replace(
        CARDS["aptos"], digests={key: hashlib.sha256(p.read_bytes()).hexdigest() for key, p in lists.items()}
    )
    with serving(tmp_path / "splits") as address:
        monkeypatch.setattr(preparing, "SPLITS_URL", address)
        with pytest.raises(DataError, match="does not have the expected checksum"):
            preparing.download_split_lists(CARDS["aptos"], tmp_path / "cache")
        with pytest.raises(DataError, match=r"DDR_train.txt cannot be downloaded \(HTTP Error 404.*--splits"):
            preparing.download_split_lists(CARDS["ddr"], tmp_path / "cache")
        preparing.download_split_lists(card, tmp_path / "cache")
    folder = preparing.download_split_lists(card, tmp_path / "cache")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {p.name: p.read_text() for p in lists.values()}


def test_another_retinamnist_file_is_pointed_out_and_a_damaged_one_refused(tmp_path, root):
    arrays = {"images": np.zeros((5, 28, 28, 3), np.uint8), "labels": np.arange(5)[:, None]}
    path = tmp_path / "retinamnist.npz"
    np.savez(path, **{f"{split}_{key}": value for split in ("train", "val", "test") for key, value in arrays.items()})
    assert "its checksum differs" in preparing.prepare_retinamnist(tmp_path, root, tmp_path / "cache").warnings[-1]
    assert root.split_lists("retinamnist").keys() == {"train", "crossval", "test"}
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(DataError, match="not a whole RetinaMNIST file"):
        preparing.prepare_retinamnist(path, root, tmp_path / "cache")


@needs_real_data
def test_retinamnist_is_downloaded_with_its_three_official_splits(tmp_path, root, monkeypatch):
    with serving(REAL_DATA / "retinamnist") as address:
        monkeypatch.setattr(preparing, "RETINAMNIST_URL", f"{address}/retinamnist.npz")
        assert not preparing.prepare_retinamnist(None, root, tmp_path / "cache").warnings
    dataset = load_dataset(root, "retinamnist", tmp_path / "cache")
    assert [len(dataset.indices(split)) for split in ("train", "crossval", "test")] == [1080, 120, 400]
    assert np.array_equal(
        decode(dataset.samples[-1].path), np.load(REAL_DATA / "retinamnist/retinamnist.npz")["test_images"][-1]
    )


@needs_real_data
def test_idrid_agrees_with_its_publishers_grades_and_has_its_known_duplicates(tmp_path, root):
    assert not prepare(CARDS["idrid"], REAL_DATA / "idrid", REAL_DATA / "gdrbench-splits", root).warnings
    [blurred_rim] = (REAL_DATA / "idrid").rglob("*Training Set/IDRiD_089.jpg")  # no circle fits it
    assert np.array_equal(crop_file(blurred_rim).pixels, crop_file(blurred_rim, version=UNCHECKED).pixels)
    scan = scan_dataset(root, "idrid", tmp_path / "cache")
    for split, table in zip(("train", "crossval"), sorted((REAL_DATA / "idrid").rglob("*.csv")), strict=True):
        published = {row[0]: int(row[1]) for row in list(csv.reader(table.read_text().splitlines()))[1:]}
        assert {
            s.path.stem.removesuffix("_train"): s.grade for s in scan.dataset.samples if s.split == split
        } == published
    found = audit(scan)
    assert (len(found["duplicate_groups"]), len(found["conflicting_groups"])) == (7, 4)
    assert found["cross_split_groups"] == [["IDRID/nodr/IDRiD_118.jpg", "IDRID/severe_npdr/IDRiD_064.jpg"]]


@needs_real_data
@pytest.mark.parametrize(("name", "leaks"), [("messidor", 0), ("deepdr", 0), ("ddr", 0), ("fgadr", 0), ("rldr", 29)])
def test_every_name_in_the_real_lists_is_matched(tmp_path, root, name, leaks):
    save(np.zeros((4, 4, 3), np.uint8), tmp_path / "one.png")
    (tmp_path / "source").mkdir()
    for path in (REAL_DATA / "gdrbench-splits").glob(f"{name.upper()}_*"):
        for line in path.read_text().splitlines():
            os.link(tmp_path / "one.png", tmp_path / "source" / (line.split("/")[-1].split(".")[0].lower() + ".PNG"))
    assert not prepare(CARDS[name], tmp_path / "source", REAL_DATA / "gdrbench-splits", root, crop=False).warnings
    assert root.count_missing(name) == 0
    root.images.rename(root.path / "gone")  # patients are found from the lists alone
    assert len(audit(scan_dataset(root, name, tmp_path / "cache"))["cross_split_patients"]) == leaks


@pytest.mark.parametrize(("crop", "departure"), [(True, "low-resolution copy"), (False, "without GDRBench's crop")])
def test_runs_will_know_how_the_images_differ_from_gdrbenchs(tmp_path, root, crop, departure):
    publish(tmp_path, "aptos")
    for _ in range(2):  # also after a second command that finds nothing to do
        run(tmp_path, root, "aptos", crop=crop)
        assert departure in " ".join(departures_of(load_dataset(root, "aptos", tmp_path / "cache")))
