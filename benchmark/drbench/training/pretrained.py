"""Finds pretrained files: the user's own, or the Hugging Face hub's."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError

from drbench.core.backbones import TIMM_PREFIX, BackboneCard
from drbench.core.spec import WEIGHTS
from drbench.core.system import expand_home
from drbench.errors import InputError

_OPEN_CLIP = "open_clip_"
_OLDER_FILE = "pytorch_model.bin"  # all that some of the repositories that timm points to have
_DISK_FAULTS = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)]
_may_download = ContextVar("may_download", default=True)


@contextmanager
def cached_only() -> Iterator[None]:
    """Find only the files that are on this machine already, and download nothing."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


def backbone_files(card: BackboneCard, own: str | None, instead: str = "") -> dict[str, Path]:
    """Find a backbone's file, under its key in `RunSpec.weights`. A backbone with random weights has none."""
    if own:
        path = expand_home(own).absolute()
        if not path.is_file():
            raise InputError(
                f"The weights of {card.name} are not at {path}: there is no such file. Correct it in --set."
            )
        return {WEIGHTS: path}
    if card.repository is None:
        return {}
    if card.off_hub and not try_to_load_from_cache(card.repository, card.file):
        remedy = instead or f"give a file with --set {card.name}.{WEIGHTS}=FILE"
        raise InputError(f"The weights of {card.name} are not on the hub: {card.off_hub}. Choose another, or {remedy}.")
    names = [card.file, _OLDER_FILE] if card.name.startswith(TIMM_PREFIX) else [card.file]
    instead = instead or f"download {card.file} yourself and give it with --set {card.name}.{WEIGHTS}=FILE"
    return {WEIGHTS: _from_hub(card.repository, names, card.name, instead, gated=card.gated)}


def method_files(method: str, setting: str, source: str, names: Sequence[str], instead: str = "") -> dict[str, Path]:
    """Find a model in a folder or by its name on the hub: one of the files `names`, and its config."""
    folder = expand_home(source).absolute()
    wanted = f"{' or '.join(names)} with its config"
    if not folder.exists():
        instead = instead or f"put {wanted} in a folder and give it with --set {method}.{setting}=DIR"
        if source.startswith("timm/") and names[0].startswith(_OPEN_CLIP):
            names = names[:1]  # the other files there hold the image encoder alone, and may be cached for a backbone
        tensors = _from_hub(source, names, method, instead)
        return {setting: tensors, f"{setting}_config": _from_hub(source, [_config_of(tensors.name)], method, instead)}
    for name in names:
        if (folder / name).is_file() and (folder / _config_of(name)).is_file():
            return {setting: folder / name, f"{setting}_config": folder / _config_of(name)}
    pairs = ", or ".join(f"{_config_of(name)} and {name}" for name in names)
    raise InputError(f"{method}.{setting} must be a folder that holds {pairs}, and {folder} is not.")


def _config_of(name: str) -> str:
    return f"{_OPEN_CLIP}config.json" if name.startswith(_OPEN_CLIP) else "config.json"


def _from_hub(repository: str, names: Sequence[str], owner: str, instead: str, *, gated: bool = False) -> Path:
    page = f"https://huggingface.co/{repository}"
    try:
        return _download_first(repository, names)
    except HFValidationError:
        raise InputError(f"{repository} is neither a folder nor a name on the hub. For {owner}, {instead}.") from None
    except Exception as error:  # the hub's client passes on whatever its transport raises
        if fault := _disk_fault(error):
            raise InputError(
                f"The weights of {owner} cannot be saved in {constants.HF_HUB_CACHE} ({fault}). "
                "Make room there, or point HF_HOME at another folder."
            ) from None
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        cause = "no connection"
        if isinstance(refusal, HfHubHTTPError):
            cause = f"the hub answered {refusal.response.status_code}"
        remedy = f"Check that you can open {page}"
        if gated or isinstance(refusal, GatedRepoError):
            remedy = f"They are gated: ask for access at {page} and log in with `hf auth login`"
        raise InputError(f"The weights of {owner} cannot be downloaded ({cause}). {remedy}, or {instead}.") from None


def _disk_fault(error: BaseException | None) -> str | None:
    """Find a fault of the disk by the system's words for it, which is all that the hub's compiled downloader gives."""
    if error is None:
        return None
    said = next((fault for fault in _DISK_FAULTS if fault in str(error)), None)
    return said or _disk_fault(error.__cause__ or error.__context__)


def _download_first(repository: str, names: Sequence[str]) -> Path:
    for name in names:  # a file that is here already needs no connection
        if isinstance(cached := try_to_load_from_cache(repository, name), str):
            return Path(cached)
    try:
        return Path(hf_hub_download(repository, names[0], local_files_only=not _may_download.get()))
    except RemoteEntryNotFoundError:
        if len(names) == 1:
            raise
        return _download_first(repository, names[1:])
