"""What is installed and downloaded. Finding that out downloads nothing."""

import platform
import shutil
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import torch
from huggingface_hub import constants

from drbench.backbones import BACKBONES
from drbench.errors import InputError
from drbench.training.environment import git_commit
from drbench.training.pretrained import backbone_files, cached_only
from drbench_datasets.errors import DataError
from drbench_datasets.root import Root

_PACKAGES = ("drbench", "torch", "torchvision", "timm", "numpy", "pillow", "mlflow")


def versions() -> dict[str, str]:
    found = {"system": platform.platform(), "python": platform.python_version()}
    found |= {package: _version_of(package) for package in _PACKAGES}
    toolkits = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    built_for = next((f"{name} {version}" for name, version in toolkits.items() if version), "the CPU alone")
    return {**found, "torch built for": built_for, "commit": git_commit()}


def disks(folders: Mapping[str, Path]) -> list[dict[str, str | int]]:
    """The free bytes where each folder is or would be, and where the weights go."""
    rows: list[dict[str, str | int]] = []
    for name, folder in {**folders, "weights": Path(constants.HF_HUB_CACHE)}.items():
        nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
        rows.append({"for": name, "folder": str(folder), "free": shutil.disk_usage(nearest).free})
    return rows


def weights_at_hand() -> dict[str, bool]:
    return {name: _is_downloaded(name) for name, card in BACKBONES.items() if card.repository}


def datasets_at_hand(root: Root) -> dict[str, str]:
    return {name: _state_of(root, name) for name in root.names()}


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _is_downloaded(backbone: str) -> bool:
    try:
        with cached_only():
            return bool(backbone_files(BACKBONES[backbone], None))
    except InputError:
        return False


def _state_of(root: Root, name: str) -> str:
    try:
        if not root.has(name):
            return "a split list is missing"
        return f"images missing: {missing:,}" if (missing := root.count_missing(name)) else "ready"
    except DataError as error:
        return error.problems[0]
