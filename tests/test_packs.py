import getpass
import itertools
import json
import shutil
from dataclasses import replace

import pytest

from drbench import api, packs
from drbench.errors import InputError
from drbench.report.build import write_report
from drbench.store import Store
from drbench.summary.loading import load_summary
from drbench.summary.record import FinishedRun
from support import FROZEN, command, made_up_spec, mirrored, simulate_run, snapshot, train_here


def pack(store, out, *flags):
    return command("pack", "--results", store.path, "--out", out, *flags)


def unpack(source, store, status=0):
    return command("unpack", source, "--results", store.path, status=status)


def report(store, out):
    """All but what holds times and memory."""
    write_report(store, out, umap=False)
    files = [out / "comparisons.csv", *out.glob("tables/*.csv"), *out.glob("figures/*.png")]
    return {path.name: path.read_bytes() for path in files if not path.name.startswith("cost")}


def test_two_folders_packed_and_merged_equal_one_that_ran_all_the_seeds(places, tmp_path):
    grid, flags = ("mse,corn", *FROZEN), {"protocol": "cv", "tune": 2}
    for name, seeds in {"all": "0,1,2", "hers": "0", "his": "1,2"}.items():
        train_here(replace(places, store=Store(tmp_path / name)), *grid, seeds=seeds, **flags)
    merged = Store(tmp_path / "merged")
    for name in ("hers", "his"):
        pack(Store(tmp_path / name), tmp_path / "pack")
    assert "6 runs (6 new)" in unpack(tmp_path / "pack", merged)
    expected = report(Store(tmp_path / "all"), tmp_path / "a")
    assert "trials-smoke-cv-tune2.csv" in expected and report(merged, tmp_path / "b") == expected
    unpack(tmp_path / "pack", Store(tmp_path / "hers"))
    assert report(Store(tmp_path / "hers"), tmp_path / "c") == expected

    before = snapshot(merged.path), snapshot(tmp_path / "pack")
    assert "6 there already" in unpack(tmp_path / "pack", merged) and "6 there already" in pack(
        merged, tmp_path / "pack"
    )
    assert (snapshot(merged.path), snapshot(tmp_path / "pack")) == before
    settings = dict(text.split("=") for text in (*FROZEN, "epochs=2"))
    again = api.run(
        "mse,corn",
        "aptos",
        backbone="tiny",
        profile="smoke",
        settings=settings,
        **flags,
        data=places.root.path,
        results=merged.path,
    )
    assert len(again) == 6 and not list(merged.path.glob("runs/*/log.txt"))
    statuses = json.loads(command("status", "--results", merged.path, "--json"))
    assert {(run["state"], run["qwk"]) for run in statuses} == {("done", kappa) for kappa in again.qwk}
    assert sorted(run.data.metrics["qwk"] for run in mirrored(merged)[1]) == sorted(again.qwk)
    with pytest.raises(InputError, match="came from a pack"):
        api.load_run(again.run_id[0], merged.path)


def test_a_pack_names_no_image_patient_user_or_path_and_keeps_the_id(places, tmp_path):
    entries = places.root.entries("aptos")[0]
    places.root.register(places.root.card("aptos"), entries, {e.name: f"Patient{n}" for n, e in enumerate(entries)})
    plugin = tmp_path / "mine.py"
    plugin.write_text(
        "from dataclasses import dataclass\nfrom drbench_methods import mse\nclass Mine(mse.Mse):\n    name = 'mine'\n"
        "    @dataclass(frozen=True)\n    class Config:\n        table: str = ''\n"
    )
    [folder] = train_here(places, "mine", f"table={tmp_path}/prior.csv", plugins=[plugin])
    stored = folder.read(folder.spec_file)
    stored["spec"]["description"]["command"] = (
        f"bench run --methods mine --data={tmp_path} --account lab7 --plugin {plugin} --set table={tmp_path}/x"
    )
    folder.spec_file.write_text(json.dumps(stored))
    folder.note_environment({"user_git_commit": "c0ffee", "slurm_job_id": "424242"})
    pack(places.store, tmp_path / "pack")
    [file] = (tmp_path / "pack").iterdir()
    run = FinishedRun.from_text(file.read_text(), file)
    text = json.dumps({**json.loads(file.read_text()), "evidence": None})
    secrets = ("Patient", ".png", "pytest", "prior.csv", "mine.py", "lab7", "c0ffee", "424242", f"/{getpass.getuser()}")
    assert [secret for secret in secrets if secret in text] == [] and run.run_id == folder.run_id
    assert run.spec.description.command == "bench run --methods mine --plugin FILE --set table=PATH"
    unpack(file, other := Store(tmp_path / "other"))
    assert [each.run_id for each in other.folders()] == [folder.run_id]


def test_a_summary_stays_small_however_many_epochs_and_images(store):
    folder = simulate_run(store, made_up_spec(), images=2000, epochs=1500, patients=True)
    assert 10_000 < len(load_summary(folder).to_text()) < 50_000


def test_the_same_id_with_other_numbers_is_named_and_overwrites_nothing(store, tmp_path):
    other = Store(tmp_path / "other")
    for each, noise in ((store, 0.5), (other, 1.5)):
        run_id = simulate_run(each, made_up_spec(), noise=noise).run_id
    pack(other, tmp_path / "pack")
    kappa, packed = api.load_results(store.path).qwk.item(), snapshot(tmp_path / "pack")
    for done in (packs.unpack(tmp_path / "pack", store), packs.pack(store, tmp_path / "pack")):
        assert done.counts == {"left alone": 1} and f"({run_id}) has other numbers" in done.warnings[0]
    assert api.load_results(store.path).qwk.item() == kappa and snapshot(tmp_path / "pack") == packed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:500], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"seed":1', '"seed":"../../x"'), "is damaged"),
        (lambda text: text.replace('"summary_format":1', '"summary_format":2'), "newer drbench"),
        (lambda text: text.replace('"recipe":{', '"recipe":{"warmup":3,'), "has the setting warmup"),
        (lambda text: text + " " * 1_000_000, "too large"),
    ],
)
def test_a_pack_with_a_bad_file_is_refused_whole(store, tmp_path, change, cause):
    run_id = [simulate_run(store, made_up_spec(seed=seed)).run_id for seed in range(2)][1]
    pack(store, tmp_path / "pack")
    file = tmp_path / "pack" / f"{run_id}.json"
    file.write_text(change(file.read_text()))
    said = unpack(tmp_path / "pack", Store(tmp_path / "new"), status=2)
    assert cause in said and run_id in said and not (tmp_path / "new").exists()


def test_an_older_pack_shows_a_dash_for_what_it_lacks_and_a_checkout_on_windows_reads_the_same(store, tmp_path):
    simulate_run(store, made_up_spec())
    pack(store, tmp_path / "pack")
    [file] = (tmp_path / "pack").iterdir()
    stored = json.loads(file.read_text())
    older = stored["evidence"]["paper"]
    del stored["trials"], older["measures"]["score_auc"], older["screening"], older["calibration"]
    file.write_bytes(("\ufeff" + json.dumps({**stored, "later": 1}, indent=1).replace("\n", "\r\n")).encode())
    shutil.rmtree(store.path / "runs")
    unpack(file.parent, store)
    write_report(store, tmp_path / "out", umap=False)
    assert "(n=1) | – | – |\n" in (tmp_path / "out/tables/measures-paper.md").read_text()
    assert "an earlier release made the summaries" in (tmp_path / "out/index.html").read_text()
    assert api.load_results(store.path)[["accuracy", "auc", "score_auc"]].notna().values.tolist() == [[1, 0, 0]]


def test_a_newer_summary_replaces_an_older_one_and_never_the_reverse(store, tmp_path):
    simulate_run(store, made_up_spec())
    pack(store, tmp_path / "new")
    [file] = shutil.copytree(tmp_path / "new", tmp_path / "old").iterdir()
    stored = json.loads(file.read_text())
    for evidence in stored["evidence"].values():
        del evidence["measures"]["score_auc"], evidence["screening"]
    file.write_text(json.dumps(stored))
    merged = Store(tmp_path / "merged")
    counts = [packs.unpack(tmp_path / name, merged).counts for name in ("old", "new", "old")]
    assert counts == [{"new": 1}, {"updated": 1}, {"there already": 1}]
    assert packs.pack(store, tmp_path / "old").counts == {"updated": 1}


def test_a_run_that_was_asked_for_as_a_row_stays_one_in_whatever_order_it_is_merged(tmp_path):
    row, sweep = Store(tmp_path / "row"), Store(tmp_path / "sweep")
    run_id = simulate_run(row, made_up_spec("dodr", overrides={"lambda": 0.5})).run_id
    shutil.copytree(row.path, sweep.path)
    for store, swept in ((row, []), (sweep, ["lambda"])):
        store.folder(run_id).note_swept(swept)
        packs.pack(store, store.path / "pack")

    for first, second in itertools.permutations([row, sweep]):
        shared, merged = first.path / "shared", Store(first.path / "merged")
        for store in (first, second):
            packs.pack(store, shared)
            packs.unpack(store.path / "pack", merged)
        assert json.loads((shared / f"{run_id}.json").read_text())["swept"] == []
        assert load_summary(merged.folder(run_id)).swept == []
        for store in (first, second):
            assert packs.pack(store, shared).counts == {"there already": 1}
            assert packs.unpack(store.path / "pack", merged).counts == {"there already": 1}
        merged.folder(run_id).note_swept(["lambda"])  # as `bench run` does for a sweep
        assert load_summary(merged.folder(run_id)).swept == []

    assert packs.unpack(row.path / "pack", sweep).counts == {"updated": 1}
    assert load_summary(sweep.folder(run_id)).swept == []
