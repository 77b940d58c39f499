import io
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from drbench import api
from drbench.results.summarising import note_corrections
from drbench_datasets import copies, dataset
from drbench_datasets.cards import Card, Entry
from drbench_datasets.copies import fingerprint, originals
from drbench_datasets.crop import crop_fundus
from drbench_datasets.dataset import load_dataset
from drbench_datasets.files import digest_of
from drbench_datasets.images import decode, pixel_digest, save
from drbench_datasets.prepare import draw_fundus
from drbench_datasets.protocols import data_digest, join, make_splits, seen_images, shared_images
from support import FROZEN, REAL_DATA, command, needs_real_data, predictions, snapshot, train_here

EDITS = {
    "halved": lambda image: image.reduce(2),
    "saved again": lambda image: image,
    "squashed": lambda image: image.resize((160, 224)),
    "flipped": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "quarter turn": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "turned": lambda image: image.rotate(13, Image.Resampling.BILINEAR),
    "flipped and turned": lambda image: image.transpose(Image.Transpose.TRANSPOSE).rotate(130, expand=True),
    "darker": lambda image: image.point(lambda level: 0.7 * level),
}


def edited(pixels, edit):
    EDITS[edit](Image.fromarray(pixels)).save(file := io.BytesIO(), "JPEG", quality=70)
    return decode(file)


def originals_of(pictures):
    return originals(
        [SimpleNamespace(grade=0, pixel_digest=pixel_digest(p), fingerprint=fingerprint(p)) for p in pictures]
    )


def fundus(seed):
    return draw_fundus(2 + seed % 3, np.random.default_rng(seed))


def texture(seed):
    """Noise of standard deviation 1, in grains of a few pixels."""
    grains = gaussian_filter(np.random.default_rng(seed).normal(size=(128, 128)), 2)
    return grains / grains.std()


def grey(levels):
    return np.dstack([np.clip(levels, 0, 255).astype(np.uint8)] * 3)


def radiograph(seed):
    """It fills its frame, and all have the same joint."""
    return grey(150 - 90 * (abs(np.arange(128) - 64) < 5)[:, None] + 8 * texture(seed))


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("draw", [fundus, radiograph])
def test_each_copy_finds_its_original_and_no_other(draw, edit):
    pictures = [draw(seed) for seed in range(10)]
    assert originals_of([*pictures, *(edited(each, edit) for each in pictures)]) == [*range(10)] * 2


@needs_real_data
def test_copies_of_real_photographs_are_found_after_the_crop_and_without_it():
    photographs = [decode(path) for path in sorted((REAL_DATA / "idrid").rglob("*.jpg"))[:300:60]]
    pictures = [crop_fundus(edited(each, edit)).pixels for edit in EDITS for each in photographs]
    assert originals_of([*photographs, *pictures]) == [*range(5)] * (1 + len(EDITS))


def test_plain_shapes_are_copies_only_if_they_are_identical():
    shapes = [grey(255 * np.exp(-(((np.mgrid[:96, :96][1] - 48) / width) ** 2))) for width in range(22, 30)]
    for level in range(130, 146, 2):
        ImageDraw.Draw(image := Image.new("RGB", (60, 48))).ellipse((8, 2, 51, 45), (level, 60, 30))
        shapes += [np.asarray(image), edited(np.asarray(image.point(lambda value: 1.5 * value)), "saved again")]
    shapes += [grey(np.full(size, level)) for size in [(1, 1), (1, 900), (64, 64)] for level in (0, 255)]
    shapes = list({pixel_digest(each): each for each in shapes}.values())
    assert originals_of([*shapes, shapes[9]]) == [*range(len(shapes)), 9]


def test_a_chain_of_doubtful_links_is_cut_and_any_number_of_sure_copies_is_not():
    rng, drifting = np.random.default_rng(0), [texture(0)]
    for seed in range(1, 60):
        drifting.append(0.9 * drifting[-1] + np.sqrt(1 - 0.9**2) * texture(seed))
    assert 5 < max(Counter(originals_of(grey(128 + 20 * each) for each in drifting)).values()) <= 20
    assert originals_of(grey(128 + 20 * texture(0) + rng.normal(0, 2, (128, 128))) for _ in range(60)) == [0] * 60


def test_near_hashes_are_found_among_many_and_few_others_get_a_closer_look():
    rng = np.random.default_rng(0)
    bits = rng.random((5000, 256)) < 0.5
    pairs = copies._candidates(np.packbits([*bits, *(bits[:200] ^ (rng.random((200, 256)) < 0.15))], axis=1))
    assert pairs.tolist() == [[n, 5000 + n] for n in range(200)]


def add(places, name, pictures, validation=()):
    """A dataset whose grades run from 0 to 4 and round again."""
    entries = [
        Entry(f"{name}/{n}.png", n % 5, "crossval" if n in validation else "train") for n in range(len(pictures))
    ]
    for entry, pixels in zip(entries, pictures, strict=True):
        save(pixels, places.root.images / entry.name)
    places.root.register(Card(name, name), entries)
    return load_dataset(places.root, name, places.cache)


@pytest.fixture
def copied(places):
    """The images 50 to 54 are copies of 0 to 4. They are among the test images, which begin at 40."""
    pictures = [fundus(seed) for seed in range(50)]
    return add(places, "copied", [*pictures, *map(edited, pictures[:5], EDITS)], range(40, 55))


def test_the_audit_lists_copies_and_folds_keep_them_together(places, copied):
    found = json.loads(command("data", "audit", "copied", "--json", "--data", places.root.path))
    assert found["cross_split_groups"] == [[f"copied/{n}.png", f"copied/{50 + n}.png"] for n in range(5)]
    for split in (each for seed in range(3) for each in make_splits(copied, "cv", seed)):
        assert all((n in part) == (50 + n in part) for n in range(5) for part in vars(split).values())


def test_an_id_changes_exactly_where_copies_change_the_splits(places, copied):
    plain = replace(copied, samples=copied.samples[:50])
    in_training = replace(copied, samples=(*(replace(s, split="train") for s in copied.samples[50:]), *plain.samples))
    across, changed = join(copied, [load_dataset(places.root, "ddr", places.cache)]), []
    cases = [(data, protocol) for data in (plain, copied, in_training) for protocol in ("paper", "holdout", "cv")]
    for data, protocol in [*cases, (across, "dg"), (across, "esdg")]:
        before = data.without_fingerprints()
        changed.append(make_splits(data, protocol, 0) != make_splits(before, protocol, 0))
        assert changed[-1] == (data_digest(data, protocol) != data_digest(before, protocol))
    assert 0 < sum(changed) < len(changed)
    assert data_digest(plain, "cv") == digest_of([plain.digest, "cv", [*range(50)]])


def test_copies_in_another_dataset_are_left_out_of_dg_and_of_eval(places, copied):
    pictures = [*(edited(fundus(seed), "turned") for seed in range(3)), *map(fundus, range(100, 112))]
    both = join(add(places, "other", pictures, range(10)), [copied])
    assert np.flatnonzero(seen_images(both, make_splits(both, "dg", 0)[0])).tolist() == [5, 6, 7]
    assert ": 3." in shared_images(both)[0]
    [folder] = train_here(places, "mse", *FROZEN, datasets="copied")
    assert predictions(folder)["seen"].tolist() == [False] * 10 + [True] * 5
    (places.root.images / "copied").rename(places.root.images / "gone")
    given = "--datasets", "other", "--json", "--data", places.root.path, "--results", places.store.path
    [scored] = json.loads(command("eval", folder.run_id, *given))
    assert (scored["images"], scored["left_out_images"]) == (7, 3)


@pytest.mark.parametrize(("protocol", "left_out"), [("paper", 5), ("holdout", 5), ("cv", 10)])
def test_a_run_that_knew_only_identical_images_is_scored_without_the_copies(
    places, copied, monkeypatch, protocol, left_out
):
    with monkeypatch.context() as patch:
        patch.setattr(dataset, "fingerprint", lambda pixels: "")
        older = replace(places, cache=places.cache.with_name("older"))
        [folder] = train_here(older, "mse", *FROZEN, datasets="copied", protocol=protocol)
    assert api.load_results(places.store.path).left_out_images.item() == 0
    before = snapshot(folder.path)
    assert [note_corrections(places.store, {"copied": copied}) for _ in range(2)] == [1, 0]
    assert api.load_results(places.store.path).left_out_images.item() == left_out and snapshot(folder.path) == before

    given = "--datasets", "copied", "--json", "--data", places.root.path, "--results", places.store.path
    [scored] = json.loads(command("eval", folder.run_id, *given))
    assert 0 < scored["left_out_images"] <= left_out

    (places.store.path / "corrections").rename(places.store.path / "unused")
    np.savez(folder.predictions_file, **{key: each for key, each in predictions(folder).items() if key != "seen"})
    assert api.load_results(places.store.path).left_out_images.item() == left_out


def test_cached_and_generated_datasets_open_without_the_hashing_library(places, copied):
    program = (
        "import sys, pathlib; sys.modules['imagehash'] = None\n"
        "from drbench_datasets import copies, dataset, root\n"
        "data, cache = map(pathlib.Path, sys.argv[1:])\n"
        "for name in ('copied', 'aptos'):\n"
        "    print(len({*copies.originals(dataset.load_dataset(root.Root(data), name, cache).samples)}))"
    )
    done = subprocess.run([sys.executable, "-c", program, places.root.path, places.cache], capture_output=True)
    assert done.stdout.split() == [b"50", b"55"], done.stderr
