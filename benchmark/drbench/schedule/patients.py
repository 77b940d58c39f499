"""Keeps the patients of finished runs current.

Where patients do not shape the splits, naming them changes no run id. They still decide what the report resamples.
"""

from collections.abc import Sequence

import numpy as np

from drbench.fits import SELECT
from drbench.schedule.preflight import ReadyRun
from drbench.spec import RunSpec
from drbench.store import Store, save_arrays
from drbench_datasets.protocols import make_splits


def refresh_patients(runs: Sequence[ReadyRun], store: Store) -> int:
    """In every finished run on the data of `runs`. Returns how many changed."""
    current = {}
    for key, dataset in {_data_of(run.spec): run.dataset for run in runs}.items():
        if key[1] != "cv" and any(sample.patient for sample in dataset.samples):
            [split] = make_splits(dataset, key[1], seed=0)
            parts = {"patient": split.report, f"{SELECT}patient": split.select}
            patients = np.array([sample.patient or "" for sample in dataset.samples])
            current[key] = {name: patients[images] for name, images in parts.items() if images}
    refreshed = 0
    for folder in store.folders() if current else ():
        columns = current.get(_data_of(folder.spec)) if folder.is_done() else None
        if columns and (stored := folder.predictions(*columns)):
            is_stale = any(not np.array_equal(values, columns[name]) for name, values in stored.items())
            if is_stale and (arrays := folder.predictions()):
                save_arrays(folder.predictions_file, {**arrays, **columns})
                refreshed += 1
    return refreshed


def _data_of(spec: RunSpec) -> tuple[str, str, str]:
    return spec.dataset, spec.protocol, spec.data_digest
