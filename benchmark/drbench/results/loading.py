"""A finished folder's summary, which is made on first use and again whenever the files that it rests on change."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from drbench.core.fits import PACKED_READINGS, Reading, Rule, latest_evaluations
from drbench.core.spec import fewest_swept
from drbench.core.system import cache_folder
from drbench.errors import InputError
from drbench.results.folder import RunFolder, load_arrays
from drbench.results.store import Request, corrections_file
from drbench.results.summary import Summary
from drbench_datasets.files import digest_of, write_text

_CONTENT_VERSION = 6  # raise it when summaries change, so that those of runs whose predictions are here are made again


def load_summary(
    folder: RunFolder, requests: Mapping[str, Request], readings: Sequence[Reading] = PACKED_READINGS
) -> Summary:
    """A finished folder's summary, as it may be passed on. Raises `InputError` if the folder is damaged.

    It has those of the `readings` that the folder allows.
    """
    if folder.is_unpacked():
        run = _unpacked_summary(folder, readings)
    else:  # the same, whatever else has been asked of it
        run = _cached_summary(folder, readings)
        keys = {run.key_of(each) for own in readings for each in (own, own.native, own.native.published)}
        run = replace(run, evidence={key: each for key, each in run.evidence.items() if key in keys})
    request = requests.get(folder.spec.cell_id, Request())
    return replace(
        run,
        evaluations=latest_evaluations([*run.evaluations, *folder.evaluations()]),
        swept=fewest_swept(run.swept, request.swept, folder.spec.description.swept),
        asked=request.time or run.asked,
        made_from="",
    )


def private_summary(folder: RunFolder, requests: Mapping[str, Request], readings: Sequence[Reading]) -> Summary:
    """The summary for its author's own report, in which a setting that is a path is not replaced by its digest."""
    run, about = load_summary(folder, requests, readings), folder.spec.description
    about = replace(run.spec.description, settings=about.settings, overrides=about.overrides)
    return replace(run, spec=replace(run.spec, description=about))


def _unpacked_summary(folder: RunFolder, readings: Sequence[Reading]) -> Summary:
    run, file = folder.packed_summary(), folder.packed_predictions_file
    if all(map(run.has, readings)) or not file.exists():
        return run
    from drbench.results.archives import with_packed_readings

    return with_packed_readings(run, load_arrays(file) or {}, readings, file)


def _cached_summary(folder: RunFolder, readings: Sequence[Reading]) -> Summary:
    """The first one is kept in the folder, whose files never change. Later ones go to the cache."""
    if damage := folder.damage():
        raise InputError(damage)
    signature, stored = _signature(folder), None
    cached = cache_folder() / "summaries" / f"{signature}.json"
    for place in (cached, folder.summary_file):
        with suppress(InputError, OSError):
            if (stored := Summary.from_text(place.read_bytes(), place)).made_from == signature:
                break
    if not stored or stored.made_from != signature or (stored.seen_images is None and _has_its_data(folder, stored)):
        # With each rule as published, it can stand for the run should the predictions be lost.
        run = _made(folder, [*readings, *(Reading(rule).published for rule in Rule)])
        if (
            stored
            and not run.clusters
            and stored.first_epoch_ended == run.first_epoch_ended
            and stored.has_numbers_of(run)
        ):
            run = replace(stored, spec=run.spec, environment=run.environment)
    elif stored.evidence and (lacking := [each for each in readings if not stored.has(each)]):
        more, run = _made(folder, lacking), stored
        if more.seen_images == stored.seen_images:  # else the data that said what to leave out have gone since
            run = replace(stored, evidence=dict(sorted((stored.evidence | more.evidence).items())))
    else:
        run = stored
    if run is stored and folder.summary_file.exists():
        return run
    text = replace(run, made_from=signature).to_text()
    run = Summary.from_text(text.encode(), folder.path)
    for place in [cached] if folder.summary_file.exists() else [folder.summary_file, cached]:
        with suppress(OSError):  # the folder may be read-only
            write_text(place, text, durable=False)
            break
    return run


def _made(folder: RunFolder, readings: Sequence[Reading]) -> Summary:
    from drbench.results.summarising import summarise  # imports SciPy, which a summary at hand need not wait for

    try:
        return summarise(folder, readings)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder.path} is damaged ({error}). Delete it, and let `bench run` train it again."
        ) from None


def _has_its_data(folder: RunFolder, run: Summary) -> bool:
    """Whether the data are back, to say which of its predictions to leave out."""
    from drbench.results.summarising import data_of

    return bool(run.evidence) and data_of(folder) is not None


def _signature(folder: RunFolder) -> str:
    """A digest of the files' content, so that it survives copying. An archive lists its members' checksums."""
    files = (folder.spec_file, folder.history_file, folder.result_file, folder.chosen_file, folder.environment_file)
    sums = [zlib.crc32(file.read_bytes()) for file in files if file.exists()]
    for file in (folder.predictions_file, corrections_file(folder)):
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            sums += [member.CRC for member in archive.infolist()]
    return digest_of([_CONTENT_VERSION, sums])[:32]
