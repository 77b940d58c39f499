"""A folder's summary, which is made on first use and again whenever the folder's files change."""

import zipfile
import zlib
from contextlib import suppress
from dataclasses import replace

from drbench.errors import InputError
from drbench.folder import fewest_swept
from drbench.locations import cache_folder
from drbench.store import RunFolder
from drbench.summary.record import FinishedRun
from drbench_datasets.files import digest_of, write_text

_CONTENT_VERSION = 3  # raise it when a summary gains a field, so that those whose predictions are here gain it


def load_summary(folder: RunFolder) -> FinishedRun:
    """Of a finished folder. Raises `InputError` if it is damaged."""
    if folder.is_unpacked():
        run = FinishedRun.from_text(folder.packed_file.read_bytes(), folder.packed_file)
    else:
        run = _remembered(folder)
    swept = fewest_swept(run.swept, folder.swept())
    return replace(run, evaluations=folder.evaluations() or run.evaluations, swept=swept)


def _remembered(folder: RunFolder) -> FinishedRun:
    mark = f'"made_from":"{_signature(folder)}",\n'
    places = (
        folder.summary_file,
        cache_folder() / "summaries" / f"{digest_of(mark)[:32]}.json",
    )  # the second if read-only
    earlier = None
    for place in places:
        with suppress(InputError, OSError, UnicodeDecodeError):
            earlier = FinishedRun.from_text(text := place.read_text(encoding="utf-8"), place)
            if mark in text:
                return earlier
    from drbench.summary.making import summarise  # imports SciPy, which a summary at hand need not wait for

    run = summarise(folder)
    if (
        earlier
        and not run.evidence
        and earlier.first_epoch_ended == run.first_epoch_ended
        and earlier.has_numbers_of(run)
    ):
        run = replace(earlier, spec=run.spec, environment=run.environment)  # the predictions were lost since
    text = run.to_text().replace("{\n", "{\n" + mark, 1)
    for place in places:
        with suppress(OSError):
            write_text(place, text, durable=False)
            break
    return FinishedRun.from_text(text, folder.path)


def _signature(folder: RunFolder) -> str:
    """By content, so that it survives copying. An archive lists its members' checksums."""
    files = (folder.spec_file, folder.history_file, folder.result_file, folder.chosen_file, folder.environment_file)
    sums = [zlib.crc32(file.read_bytes()) for file in files if file.exists()]
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(folder.predictions_file) as archive:
        sums += [member.CRC for member in archive.infolist()]
    return digest_of([_CONTENT_VERSION, sums])[:16]
