import numpy as np
import pandas as pd
from PIL import Image

from drbench.report.worst_cases import rank_cases
from support import command, predictions, train_here


def run(*grades):
    columns = {"image": [*"abcd"], "truth": [0, 4, 2, 1], "grade": grades, "score": grades}
    return {name: np.array(column) for name, column in columns.items()}


def test_methods_count_alike_however_many_seeds_they_have():
    cases = rank_cases([[run(2, 4, 2, 0)] * 3, [run(0, 1, 2, 0)]])
    assert list(cases.image) == ["b", "a", "d"] and list(cases.error) == [1.5, 1, 1]
    assert list(cases.grade) == [4, 2, 0] and list(cases.wrong_runs) == [1, 3, 4]


def test_an_image_that_one_run_leaves_out_is_left_out_for_all():
    without_a = {name: column[1:] for name, column in run(0, 4, 2, 3).items()}
    cases = rank_cases([[run(4, 3, 2, 1)], [without_a]])
    assert list(cases.image) == ["d", "b"] and list(cases.error) == [1, 0.5]


def test_the_sheet_is_made_only_on_request_and_stays_out_of_the_page(places, store, tmp_path):
    folders, out = train_here(places, "mse,corn"), tmp_path / "out"
    flags = ("report", "--results", store.path, "--out", out, "--no-umap")
    command(*flags, "--worst-cases")
    cases, page = pd.read_csv(out / "worst-cases/smoke-aptos.csv"), (out / "index.html").read_text()
    stored = [(predictions(folder), folder.chosen().epoch - 1) for folder in folders]
    errors = np.mean([abs(each["grade"][epoch] - each["truth"]) for each, epoch in stored], axis=0)
    expected = {name: error for name, error in zip(stored[0][0]["image"], errors, strict=True) if error}
    assert dict(zip(cases.image, cases.error, strict=True)) == expected and cases.error.is_monotonic_decreasing
    sheet = np.asarray(Image.open(out / "worst-cases/smoke-aptos.png").convert("RGB"), int)
    first = Image.open(places.root.images / cases.image[0]).resize((512, 512))
    assert np.abs(sheet[128:640, 16:528] - first).mean() < 0.5

    moved = places.root.path.rename(tmp_path / "moved")
    assert "Give its root as --data" in command(*flags, "--worst-cases", status=2)
    command(*flags, "--worst-cases", "--data", moved)
    command(*flags)
    assert not list(out.glob("worst-cases/*")) and (out / "index.html").read_text() == page

    command("pack", "--results", store.path, "--out", tmp_path / "pack")
    command("unpack", tmp_path / "pack", "--results", tmp_path / "unpacked")
    assert "a pack holds none" in command("report", "--results", tmp_path / "unpacked", "--worst-cases", status=2)
