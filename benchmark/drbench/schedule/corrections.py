"""Brings corrections of a dataset's card to its finished runs, where they change no run id.

The patients decide what the report resamples, and `fundus` whether it shows the measures of retinopathy.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import numpy as np

from drbench.core.fits import SELECT
from drbench.errors import InputError
from drbench.results.folder import RunFolder, save_arrays
from drbench.results.store import Store
from drbench_datasets.array_cache import Array
from drbench_datasets.cards import presumed_fundus
from drbench_datasets.dataset import Dataset
from drbench_datasets.errors import DataError
from drbench_datasets.files import write_json
from drbench_datasets.protocols import data_digest, make_splits
from drbench_datasets.splitting import clusters_of, group_numbers


def refresh_fundus(folder: RunFolder, fundus: bool | None) -> None:
    with suppress(InputError, KeyError, TypeError):
        stored = folder.read(folder.spec_file)
        about = stored["spec"]["description"]
        presumed = presumed_fundus(stored["spec"]["dataset"], about["synthetic"], about.get("preparation", ""))
        if about.get("fundus", presumed) != fundus and not folder.is_unpacked():
            about["fundus"] = fundus
            write_json(folder.spec_file, stored)


def refresh_patients(datasets: Iterable[Dataset], store: Store) -> int:
    """In every finished run on these data, under any protocol whose ids lack them. Returns how many changed."""
    by_name = {dataset.card.name: dataset for dataset in datasets}

    @cache
    def current(name: str, protocol: str, digest: str) -> dict[str, Array]:
        try:
            if name in by_name and protocol in ("paper", "holdout") and data_digest(by_name[name], protocol) == digest:
                return _columns(by_name[name], protocol)
        except DataError:  # the data no longer allow that protocol, and so are not those of the run
            pass
        return {}

    finished = (folder for folder in store.folders() if folder.is_done())
    return sum(
        _refresh(each, current(each.spec.dataset, each.spec.protocol, each.spec.data_digest)) for each in finished
    )


def _columns(dataset: Dataset, protocol: str) -> dict[str, Array]:
    [split], samples = make_splits(dataset, protocol, seed=0), dataset.samples
    parts = {"patient": split.test, f"{SELECT}patient": split.validation}
    columns = {name: np.array([samples[n].patient or "" for n in images]) for name, images in parts.items() if images}
    return {**columns, "group": np.array(group_numbers([samples[n] for n in split.test]))}


def _refresh(folder: RunFolder, columns: dict[str, Array]) -> bool:
    stored = folder.predictions("patient", "group") if columns else None
    if not stored or (any(stored["patient"]) and not any(columns["patient"])):  # never forget them
        return False
    stored.setdefault("group", np.array(clusters_of(stored["patient"].tolist())))
    if all(np.array_equal(values, columns[name]) for name, values in stored.items()):
        return False
    if arrays := folder.predictions():
        save_arrays(folder.predictions_file, {**arrays, **columns})
    return bool(arrays)
