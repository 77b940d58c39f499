"""The manual's commands and Python examples work, and its links lead somewhere."""

import io
import json
import random
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from typer.main import get_command

from drbench import api
from drbench.cli import app
from drbench.core.backbones import BackboneCard
from drbench.core.spec import Recipe
from drbench.plan.checks import Places
from drbench.results.migrate import FORMAT
from drbench.results.store import Store
from drbench.tools.speed_cases import CASES
from drbench.training.assembly import outline_backbone
from drbench_datasets import prepare, protocols
from drbench_datasets.cards import CARDS
from drbench_datasets.crop import crop_file
from drbench_datasets.images import save
from drbench_datasets.root import Root
from support import REPOSITORY, command, dataset_of, made_up_spec, photograph, simulate_run, train_here, unpack_stored

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
WALKTHROUGH = REPOSITORY / "docs/walkthrough.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shown(program, pages=PAGES):
    lines = [line for page in pages for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    words = (shlex.split(re.sub(r" (>|&&) .*", "", line), comments=True) for line in lines)
    return list(dict.fromkeys(tuple(each[each.index(program) + 1 :]) for each in words if program in each))


@pytest.fixture(scope="module", autouse=True)
def few_generated_images():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "generate", partial(prepare.generate, train=40, crossval=15))
        yield


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """A folder with all that the examples mention, and a function that puts real ids into an example."""
    folder = unpack_stored(FORMAT, tmp_path_factory.mktemp("docs") / "work")
    (folder / "my_method.py").write_text(blocks(REPOSITORY / "docs/own-method.md", "python")[0])
    rows = [f"{photograph(folder / f'photos/{n}.jpg', n, n % 5).name},{n % 5}\n" for n in range(25)]
    (folder / "grades.csv").write_text("image,grade\n" + "".join(rows))
    photograph(folder / "left.jpg", 99)
    shutil.copytree(folder / "results", folder / "second")
    (folder / "study.toml").write_text(blocks(REPOSITORY / "docs/studies.md", "toml")[0])
    (folder / "results/reference").symlink_to(REPOSITORY / "results/reference")
    for method in ("mse", "corn"):  # stand-ins for the study's runs, whose training needs the downloads
        simulate_run(
            Store(folder / "results"), made_up_spec(method, backbone="dinov2-s", profile="frozen", protocol="cv")
        )
    [weights] = folder.glob("results/runs/*/weights.safetensors")
    save(crop_file(folder / "left.jpg").pixels, folder / "cropped.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("sys.stdin", io.StringIO())
        command("data", "generate")
        command("data", "generate", "idrid")
        [other] = train_here(Places(Root(folder / "data"), Store(folder / "results"), folder / "cache"), "ce")
        yield lambda text: text.replace("RUN_ID", weights.parent.name).replace("OTHER_ID", other.run_id)


@pytest.mark.parametrize("words", shown("bench", [page for page in PAGES if page != WALKTHROUGH]), ids=" ".join)
def test_a_command_of_the_manual(workplace, words):
    words = [*map(workplace, words)]
    if words[0] == "run":  # real training needs the downloads
        assert '"seed"' in command(*words, "--dry-run", "--json")
    elif words[0] in ("ui", "demo", "speed", "doctor") or words[:2] == ["data", "prepare"]:  # each has tests of its own
        parser = get_command(app)
        while hasattr(parser, "commands"):
            parser = parser.commands[words.pop(0)]
        given = parser.make_context("bench", words).params  # raises for a flag that the command lacks
        if parser.name == "prepare":
            assert given["name"] in CARDS and (given["source"] is not None) == bool(CARDS[given["name"]].digests)
        elif parser.name == "speed":
            assert set(given["cases"].split(",")) <= CASES.keys()
    else:
        command(*words, *["--no-umap"] * (words[0] == "report"))


def test_the_make_targets_exist():
    targets = re.findall(r"^([a-z-]+):", (REPOSITORY / "Makefile").read_text(), re.MULTILINE)
    assert shown("make") and {words[0] for words in shown("make")} <= set(targets)


def test_the_python_examples(workplace):
    names = {}
    for block in blocks(REPOSITORY / "docs/using-models.md", "python")[1:]:  # the first is for an exported model
        exec(workplace(block), names)
    assert len(names["graded"]) == 26 and set(names["runs"].method) == {"mse", "corn", "ce", "dodr", "gol", "sord"}
    assert len(names["together"]) == 25
    assert len(names["losses"]) == 7 and all(
        loss.isfinite() and loss.requires_grad for loss in names["losses"].values()
    )
    assert all(parameter.grad.abs().sum() > 0 for parameter in names["backbone"].parameters())


def test_an_exported_model_grades_in_ten_lines_without_drbench_or_torch(workplace):
    if not Path("model.onnx").exists():
        command("export", workplace("OTHER_ID"), "--out", "model.onnx")
    example = blocks(REPOSITORY / "docs/using-models.md", "python")[0]
    barred = "import sys; sys.modules.update(torch=None, drbench=None, drbench_datasets=None)\n"
    done = subprocess.run([sys.executable, "-c", barred + example], capture_output=True, text=True, check=True)
    run_id, grade, score = done.stdout.split()
    [expected] = api.load_run(run_id, float32=True).stream(["cropped.png"], crop=False)
    assert len(example.splitlines()) <= 10
    assert int(grade) == expected.grade and float(score) == pytest.approx(expected.score, abs=1e-4)


def test_the_example_of_a_grid_from_python(workplace, monkeypatch):
    monkeypatch.setattr(api, "run", partial(api.run, dry_run=True))  # real training needs the downloads
    names = {}
    exec(blocks(REPOSITORY / "docs/running.md", "python")[0], names)
    assert len(names["runs"]) == 15 and "corn" in set(names["verdicts"].method)


def test_the_walkthrough_from_the_plugin_to_the_coauthors_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (plugin, ablation), [study] = blocks(WALKTHROUGH, "python"), blocks(WALKTHROUGH, "toml")
    Path("unimodal.py").write_text(plugin)
    Path("unimodal.toml").write_text(study)
    command("data", "generate", "idrid")
    assert len(json.loads(command("run", "--study", "unimodal.toml", "--dry-run", "--json"))) == 20

    def shrunk(text):
        text = re.sub("(tune(?: = )?)8", r"\g<1>2", text)
        return text.replace("dinov2-s", "tiny").replace("[0, 1, 2, 3, 4]", "[0]")

    Path("unimodal.toml").write_text(shrunk(study) + "[set]\nepochs = 1\nimage_size = 32\n")
    added = {"run": ["--set=epochs=1", "--set=image_size=32", "--jobs-per-device=1"], "report": ["--no-umap"]}
    for words in shown("bench", [WALKTHROUGH]):
        command(*map(shrunk, words), *added.get(words[0], []))

    names = {}
    exec(ablation, names)
    assert list(names["ablation"].metric) == ["qwk", "f1", "mae", "accuracy"]
    tables = re.findall(r"\\input\{(.*)\}", shrunk(blocks(WALKTHROUGH, "latex")[0]))
    assert len(tables) == 2
    for table in (*map(Path, tables), Path(tables[0].replace("table1", "calibration"))):
        assert "Unimodal (ours)" in table.read_text() and "Unimodal w/o gap" in table.read_text()
        assert table.read_text() == Path("coauthor-report/tables", table.name).read_text()


def test_the_examples_of_a_backbone_and_a_protocol():
    card, protocol = blocks(REPOSITORY / "docs/extending.md", "python")
    backbone = outline_backbone(eval(card, {"BackboneCard": BackboneCard}), Recipe(trainable_blocks=1))
    assert backbone.has_frozen_part

    names = {**vars(protocols), "random": random}
    exec(protocol, names)
    dataset = dataset_of((n % 5, "train" if n < 80 else "crossval", None, str(n)) for n in range(100))
    [half], [whole] = names["HALF"].splits(dataset, 0), protocols.make_splits(dataset, "holdout", 0)
    assert set(half.train) < set(whole.train) and len(half.train) == len(whole.train) // 2
    assert (half.validation, half.test) == (whole.validation, whole.test)


def test_the_readme_shows_the_manuals_method():
    assert blocks(REPOSITORY / "README.md", "python") == blocks(REPOSITORY / "docs/own-method.md", "python")[:1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", Path(target).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
