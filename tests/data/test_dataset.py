import os
import shutil
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drbench_datasets import dataset as dataset_module
from drbench_datasets.cards import CARDS, read_split_lists
from drbench_datasets.dataset import load_dataset
from drbench_datasets.errors import DataError
from drbench_datasets.files import sha256_of
from drbench_datasets.prepare import generate
from drbench_datasets.root import Root, find_split_lists
from support import REAL_DATA, needs_real_data

FIRST = "APTOS/nodr/train-00000.png"


def load(places, name="aptos"):
    return load_dataset(places.root, name, places.cache)


def rewrite(places, change, split="train"):
    path = places.root.path / "splits" / f"APTOS_{split}.txt"
    path.write_bytes(change(path.read_text()).encode())


def problems(places):
    with pytest.raises(DataError) as raised:
        load(places)
    return raised.value.problems


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("/", "\\"),
        lambda text: text.replace(" ", "\t"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "  \n\n"),
        lambda text: text.replace("\n", ".0\n"),
        lambda text: text.replace("APTOS/", "./Aptos/").replace(".png", ".PNG"),
        str.rstrip,
    ],
)
def test_lists_as_people_save_them_give_the_same_dataset(places, change):
    clean = load(places).digest
    rewrite(places, change)
    assert load(places).digest == clean


@given(
    rows=st.lists(
        st.tuples(st.from_regex(r"[a-zéø0-9][a-zéüß眼я0-9 _-]{0,8}\.png", fullmatch=True), st.integers(0, 4)),
        min_size=1,
        unique_by=lambda row: row[0],
    ),
    gap=st.sampled_from([" ", "\t", " \t  "]),
    ending=st.sampled_from(["\n", "\r\n", " \n\n"]),
    slash=st.sampled_from("/\\"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_list_reads_back_as_written(tmp_path_factory, rows, gap, ending, slash, encoding):
    path = tmp_path_factory.getbasetemp() / "list.txt"
    path.write_bytes("".join(f"SET{slash}{name}{gap}{grade}{ending}" for name, grade in rows).encode(encoding))
    entries, faults = read_split_lists({"train": path}, 5)
    assert ([(entry.name, entry.grade) for entry in entries], faults) == ([(f"SET/{n}", g) for n, g in rows], [])


def test_the_bundles_spelling_spaces_and_accents_are_found(places):
    clean = load(places, "deepdr").digest
    (places.root.images / "DEEPDR").rename(places.root.images / "DeepDR")
    (places.root.path / "splits/DEEPDR_train.txt").rename(places.root.path / "splits/DeepDR_train.txt")
    assert load(places, "deepdr").digest == clean

    clean = load(places).digest
    (places.root.images / FIRST).rename(places.root.images / unicodedata.normalize("NFD", "APTOS/œil gauché 2.png"))
    rewrite(places, lambda text: text.replace(FIRST, "APTOS/œil gauché 2.png"))
    assert load(places).digest == clean


def test_all_faults_are_named_together_with_file_and_line(places):
    (places.root.images / FIRST).unlink()
    cut = places.root.images / "APTOS/mild_npdr/train-00001.png"
    cut.write_bytes(cut.read_bytes()[:2000])
    extra = ["APTOS/a.png 5", "../secret.png 1", "C:\\a.png 1", "/a.png 1", "no-grade.png", f"{FIRST} 3"]
    rewrite(places, lambda text: text + "\n".join(extra))
    found = "\n".join(problems(places))
    for line, cause in {
        1: "is missing",
        2: "cannot be decoded",
        41: "outside the scale 0 to 4",
        42: "leaves the data root",
        43: "leaves the data root",
        44: "leaves the data root",
        45: "expected an image's path and then its grade",
        46: "has grade 3 here and grade 0 in",
    }.items():
        assert any(f"APTOS_train.txt, line {line}:" in row and cause in row for row in found.splitlines()), line


def test_a_flood_of_one_fault_is_counted(places):
    shutil.rmtree(places.root.images / "APTOS")
    assert "45 more missing images" in problems(places)[-1]


def test_a_list_in_another_encoding_is_named_with_its_line(places):
    (places.root.path / "splits/APTOS_train.txt").write_bytes(f"{FIRST} 0\rAPTOS/é.png 1\r".encode("cp1252"))
    assert "APTOS_train.txt, line 2" in problems(places)[0] and "UTF-8" in problems(places)[0]


def test_an_empty_list_is_named(places):
    rewrite(places, lambda text: "\n", "crossval")
    assert "APTOS_crossval.txt lists no images" in problems(places)[0]


def test_a_list_past_the_limit_is_refused(places):
    rewrite(places, lambda text: "\n" * 5_000_002)
    assert "more than 5,000,000 rows" in problems(places)[0]


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"num_grades": 5, "synthetic": true}', '{"title": "A", "num_grades": "x", "synthetic": true}']
)
def test_a_damaged_card_is_named(places, text):
    (places.root.path / "cards/aptos.json").write_text(text)
    assert "aptos.json is damaged" in problems(places)[0]


def test_a_missing_dataset_says_how_to_get_it(places):
    with pytest.raises(DataError, match=r"no splits/IDRID_train.txt.*bench data prepare idrid"):
        load(places, "idrid")


def test_identity_follows_content_and_not_location(places, tmp_path):
    original = load(places).digest
    shutil.copytree(places.root.path, tmp_path / "copy")
    assert load_dataset(Root(tmp_path / "copy"), "aptos", places.cache).digest == original

    rewrite(places, lambda text: text.replace(f"{FIRST} 0", f"{FIRST} 1"))
    relabelled = load(places).digest
    image, before = places.root.images / FIRST, (places.root.images / FIRST).stat()
    shutil.copy(places.root.images / "DDR/nodr/train-00000.png", image)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len({original, relabelled, load(places).digest}) == 3


def test_only_changed_images_are_read_again(places, monkeypatch):
    load(places)
    decoded, decode = [], dataset_module.decode
    monkeypatch.setattr(dataset_module, "decode", lambda path: decoded.append(path) or decode(path))
    (places.root.images / FIRST).touch()
    load(places)
    assert decoded == [places.root.images / FIRST]


def test_generated_images_never_replace_real_ones(places):
    (places.root.path / "cards/aptos.json").unlink()
    with pytest.raises(DataError, match="already holds a real aptos"):
        generate(places.root, "aptos")


@needs_real_data
@pytest.mark.parametrize("name", ["aptos", "messidor", "deepdr", "ddr", "idrid", "fgadr", "rldr"])
def test_the_official_lists_have_the_cards_counts(name):
    entries, faults = read_split_lists(find_split_lists(REAL_DATA / "gdrbench-splits", name), 5)
    assert not faults and not CARDS[name].count_differences(entries)
    lists = find_split_lists(REAL_DATA / "gdrbench-splits", name)
    assert {split: sha256_of(path) for split, path in lists.items()} == CARDS[name].digests


def test_a_passing_fault_is_not_remembered(places, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("PIL.Image.open", lambda path: os.read(-1, 1))
        assert "cannot be decoded" in problems(places)[0]
    assert len(load(places).samples) == 55
