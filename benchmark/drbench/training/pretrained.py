"""Finds pretrained files: the user's own, or the Hugging Face hub's."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from drbench.errors import InputError


def locate(repository: str, file: str, *, owner: str, setting: str) -> Path:
    """The hub's file, downloaded once. `setting` is how a user would supply it instead."""
    if isinstance(cached := try_to_load_from_cache(repository, file), str):
        return Path(cached)
    page = f"https://huggingface.co/{repository}"
    instead = f"or download {file} yourself and give it with --set {setting}=PATH"
    try:
        return Path(hf_hub_download(repository, file))
    except GatedRepoError:
        raise InputError(
            f"The weights of {owner} are gated. Ask for access at {page} and log in with `hf auth login`, {instead}."
        ) from None
    except Exception as error:  # the hub's client passes on whatever its transport raises
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__
        answer = (
            f"the hub answered {cause.response.status_code}" if isinstance(cause, HfHubHTTPError) else "no connection"
        )
        raise InputError(
            f"The weights of {owner} cannot be downloaded from {page} ({answer}). Check that you can open that page, "
            f"{instead}."
        ) from None


def own_file(text: str, *, owner: str) -> Path:
    path = Path(text).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"The weights of {owner} are not at {path}: there is no such file. Correct the path in --set.")
    return path
