"""What a run computes, and the id that follows from it."""

from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

from drbench.core.decoders import Decode
from drbench.core.settings import Value, changed_values, describe, field_names, values_of
from drbench.errors import InputError
from drbench_datasets.cards import GRADE_FOLDERS
from drbench_datasets.files import digest_of

PIPELINE_VERSION = 1
"""Raise it when a change to training or preprocessing changes results. It is part of every run id and cache key."""

MAX_TRIALS = 1000
UNKNOWN_BACKBONE = "unknown"
"""That of imported predictions, unless they are given a label."""

TrainableBlocks = int | Literal["all", "none"]
Augment = Literal["flip", "none", "dihedral", "strong"]
Sampler = Literal["shuffle", "sqrt", "balanced"]


def _within(low: float, high: float, *, default: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Recipe:
    """The settings that every method shares. The defaults are the D-ODR paper's, and must never change."""

    epochs: int = _within(1, 100_000, default=100)
    lr: float = 1e-4
    batch_size: int = _within(1, 65_536, default=128)
    weight_decay: float = _within(0, 100, default=1e-4)
    image_size: int = _within(16, 2048, default=224)
    trainable_blocks: TrainableBlocks = "all"
    preprocess: Literal["none", "green-clahe"] = "none"
    dropout: float = _within(0, 0.99, default=0.0)
    precision: Literal["mixed", "float32"] = "mixed"
    neck: int = _within(0, 16_384, default=0)
    augment: Augment = "flip"
    sampler: Sampler = "shuffle"
    lora: int = _within(0, 1024, default=0)
    decode: Decode = "native"
    token_grid: int = _within(0, 256, default=0)
    start: Literal["random", "grades"] = "random"
    min_epoch_steps: int = _within(0, 10_000, default=0)
    optimiser: Literal["adamw", "sgd"] = "adamw"
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = _within(0, 1, default=0.0)
    train_fraction: float = 1.0
    label_noise: float = _within(0, 1, default=0.0)

    def __post_init__(self) -> None:
        for name, (low, high) in ((each.name, each.metadata["range"]) for each in fields(self) if each.metadata):
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"{name} must be between {low} and {high:,}, not {getattr(self, name)}")
        if self.lr <= 0:
            raise ValueError(f"lr must be above 0, not {self.lr}")
        if not 0 < self.train_fraction <= 1:
            raise ValueError(f"train_fraction must be above 0 and at most 1, not {self.train_fraction}")
        if isinstance(self.trainable_blocks, int) and self.trainable_blocks < 0:
            raise ValueError(f"trainable_blocks must be at least 0, all or none, not {self.trainable_blocks}")


WEIGHTS = "weights"
NO_FILE = "random"
"""Stands among a run's settings in place of the digest of a pretrained file that it did not read."""
SHARED_KEYS = (*field_names(Recipe), WEIGHTS)

_OMITTED_IF_EMPTY = ("known_cell_id", "normalisation", "others", "groups_digest")


@dataclass(frozen=True)
class Axis:
    """A setting that `--tune` draws."""

    key: str
    dimension: int
    """Of the quasi-random sequence."""
    scale: Literal["linear", "log", "choice"]
    values: list[Value]
    """The two ends, or all the choices."""


@dataclass(frozen=True)
class Description:
    """What listings and reports say about a run. None of it enters the id."""

    method_title: str
    backbone_title: str
    dataset_title: str
    num_grades: int
    synthetic: bool
    settings: dict[str, Value]
    """Every resolved setting, defaults included."""
    overrides: dict[str, Value]
    """The settings that differ from what the profile and the preset give."""
    command: str = ""
    data_warnings: list[str] = field(default_factory=list)
    """What the audit found."""
    data_departures: list[str] = field(default_factory=list)
    """How the data differ from the official dataset of that name."""
    preparation: str = ""
    """As on the dataset's card. With `suffixes`, it says how to make a photograph like the training images."""
    suffixes: list[str] = field(default_factory=list)
    uncropped: list[str] = field(default_factory=list)
    """Those of its datasets whose images were kept whole."""
    splits: int = 1
    """How many the protocol makes."""
    preset_backbone: str | None = None
    """The one that the method takes unasked, if it is not the usual one."""
    other_titles: list[str] = field(default_factory=list)
    """Of the spec's `others`."""
    bit_depth: int = 16
    """As on the dataset's card: how to scale a 16-bit photograph."""
    fundus: bool = True
    """Whether the cards of all its datasets say that they hold fundus photographs."""
    recognisable: bool = True
    """Whether `could_be_fundus` knows its images, as their cards say."""
    crop_version: int = 1
    """As on the dataset's card: which crop a new photograph gets."""
    own_settings: list[str] = field(default_factory=list)
    """The keys of the method's own settings."""
    fixed_settings: list[str] = field(default_factory=list)
    """The keys of the shared settings that do not reach its method."""
    plugin_file: str = ""
    """Identifies the name of the file that `--plugin` gave, without disclosing it."""
    portable_digest: str = ""
    """Of that file and the helpers in its folder."""
    swept: list[str] | None = None
    """The settings whose sweep it was first asked for in, so that a copy of its folder keeps its place in a report."""
    imported: bool = False
    """Whether `bench import` made it from somebody's predictions."""


@dataclass(frozen=True)
class RunSpec:
    """All that determines the result of one run, and a description that does not. Its id is a hash of the former."""

    method: str
    backbone: str
    dataset: str
    seed: int
    profile: str
    protocol: str
    recipe: Recipe
    config: dict[str, Value]
    """The method's settings that differ from their defaults."""
    method_version: str
    weights: dict[str, str]
    """The digest of each pretrained file, by the setting that names it."""
    data_digest: str
    description: Description = field(compare=False)
    pipeline_version: int = PIPELINE_VERSION
    tune: int = 0
    """The number of trials, or 0 if it is not tuned."""
    search_space: list[Axis] = field(default_factory=list)
    normalisation: list[float] = field(default_factory=list)
    """The three means and then the three deviations of the input, unless they are ImageNet's."""
    others: list[str] = field(default_factory=list)
    """Under `dg` the sources of `dataset`, and under `esdg` its targets, in alphabetical order."""
    groups_digest: str = ""
    """With a `train_fraction`, of the groups of patients and copies that it keeps whole."""
    known_cell_id: str = ""
    """Only in a summary from which a part of the identity was taken out."""

    @cached_property
    def cell_id(self) -> str:
        """Shared by the runs that differ in seed alone."""
        if self.known_cell_id:
            return self.known_cell_id
        identity = {**self.to_dict(), "recipe": changed_values(self.recipe)}
        del identity["seed"], identity["description"]
        if not self.tune:
            del identity["tune"], identity["search_space"]
        return digest_of(identity)[:16]

    @cached_property
    def run_id(self) -> str:
        return digest_of([self.cell_id, self.seed])[:16]

    @property
    def is_plugin(self) -> bool:
        return "+" in self.method_version

    @property
    def plugin_digest(self) -> str:
        return self.method_version.partition("+")[2]

    @property
    def domains(self) -> tuple[str, ...]:
        """What the columns of one table of `dg` or `esdg` have in common. Empty under other protocols."""
        return tuple(sorted([self.dataset, *self.others])) if self.others else ()

    @property
    def dataset_titles(self) -> dict[str, str]:
        """The titles of its own dataset and of the others, by name."""
        titles = self.description.dataset_title, *self.description.other_titles
        return dict(zip((self.dataset, *self.others), titles, strict=True))

    @property
    def fit_count(self) -> int:
        return self.description.splits * max(self.tune, 1)

    @property
    def settings(self) -> dict[str, Value]:
        """The shared and the method's own settings. Where both have a key, it is the method's."""
        return {**values_of(self.recipe), **self.description.settings}

    @property
    def label(self) -> str:
        trials = f"{self.tune} trials" if self.tune else ""
        details = ", ".join(filter(None, [describe(self.description.overrides), trials]))
        overrides = f" ({details})" if details else ""
        return f"{self.method}{overrides} · {self.backbone} · {self.dataset} · seed {self.seed}"

    def is_drawn(self, key: str) -> bool:
        """Whether tuning draws the setting, which then has no one value."""
        return any(axis.key == key for axis in self.search_space)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in _OMITTED_IF_EMPTY}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RunSpec":
        """Raises `InputError` if it was computed with something that this release lacks."""
        strays = (stored.keys() - _names(cls)) | (stored["recipe"].keys() - _names(Recipe))
        if strays:
            raise InputError(f"it has the setting {min(strays)}, from a newer drbench; upgrade to read it")
        known = _names(Description)
        about = Description(**{key: value for key, value in stored["description"].items() if key in known})
        space = [Axis(**axis) for axis in stored.get("search_space", ())]
        return cls(**{**stored, "recipe": Recipe(**stored["recipe"]), "description": about, "search_space": space})


def _names(kind: type) -> set[str]:
    return {each.name for each in fields(kind)}


def grades_retinopathy(spec: RunSpec) -> bool:
    """Whether the run has five grades on fundus photographs, and so gets the measures of retinopathy."""
    return spec.description.fundus and spec.description.num_grades == len(GRADE_FOLDERS)


def fewest_swept(*requests: list[str] | None) -> list[str] | None:
    """Merge the lists of settings that a run was swept over. The shortest wins, so that a row always stays a row."""
    return min((keys for keys in requests if keys is not None), key=len, default=None)
