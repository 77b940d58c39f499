"""Profiles scale the recipe to the machine at hand."""

from dataclasses import dataclass

from drbench.settings import Value


@dataclass(frozen=True)
class Profile:
    name: str
    summary: str
    settings: dict[str, Value]
    stand_ins: bool = False
    """Whether tiny random networks replace all pretrained ones."""
    binding: tuple[str, ...] = ()
    """The settings that only a flag can change, and no preset."""


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("paper", "The D-ODR paper's recipe. Needs GPUs.", {}),
        Profile("laptop", "Minutes on a CPU.", {"trainable_blocks": 1, "epochs": 30, "lr": 1e-3}),
        Profile(
            "frozen",
            "Seconds a fit on a CPU: a neck and a head on the cached features of a frozen backbone.",
            {"trainable_blocks": "none", "neck": 256, "dropout": 0.2, "epochs": 30, "lr": 1e-3},
            binding=("trainable_blocks",),
        ),
        Profile(
            "smoke",
            "Seconds a run, with tiny random backbones. Checks the machinery, not the methods.",
            {"epochs": 8, "lr": 1e-3, "batch_size": 32, "image_size": 32, "precision": "float32"},
            stand_ins=True,
        ),
    )
}
