"""The summary as the report sees it, and as JSON."""

import json
import zlib
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from drbench.errors import InputError
from drbench.folder import COSTS
from drbench.selection import Rule
from drbench.settings import Value
from drbench.spec import RunSpec
from drbench.store import Evaluation
from drbench.summary.evidence import RunEvidence

SUMMARY_FORMAT = 1
"""Raise it only if a field changes its meaning. A reader does without the fields that an older summary lacks."""


@dataclass(frozen=True)
class FinishedRun:
    run_id: str
    spec: RunSpec
    metrics: dict[str, float]
    """The final ones, under their keys in MLflow."""
    ended: float
    environment: dict[str, str]
    mlflow_id: str = ""
    first_epoch_ended: float = 0.0
    """Tells two trainings of one id apart."""
    curves: dict[str, list[float]] = field(default_factory=dict)
    """By their keys in MLflow, with the numbers of their epochs as `epoch`."""
    evidence: dict[Rule, RunEvidence] = field(default_factory=dict)
    """Empty if the predictions were not at hand."""
    clusters: str = ""
    """The digest of which images are resampled together."""
    knows_patients: bool = False
    trials: list[tuple[int, dict[str, Value]]] = field(default_factory=list)
    """If it is tuned, each split's chosen trial and its settings."""
    evaluations: list[Evaluation] = field(default_factory=list)
    swept: list[str] | None = None
    """The settings whose sweep it was asked for; none if it was asked for as a row. None if that is not recorded."""
    asked: float = 0.0
    """When it was last asked for, where it came from."""

    @property
    def diverged_fits(self) -> int:
        return int(self.metrics.get("diverged_fits", 0))

    def chosen(self, metric: str, rule: Rule) -> float:
        return self.metrics[chosen_key(metric, rule)]

    def has(self, metric: str) -> bool:
        return metric in self.metrics

    def has_numbers_of(self, other: "FinishedRun") -> bool:
        return all(self.chosen(key, rule) == other.chosen(key, rule) for key in ("epoch", "qwk", "f1") for rule in Rule)

    def to_json(self) -> dict[str, Any]:
        stored = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "mlflow_id"}
        stored["spec"] = self.spec.to_dict()
        stored["evidence"] = {str(rule): each.to_json() for rule, each in self.evidence.items()}
        stored["evaluations"] = [asdict(each) for each in self.evaluations]
        return {"summary_format": SUMMARY_FORMAT, **stored}

    def to_text(self) -> str:
        """A line for each field, so that version control shows what changed."""
        lines = (
            f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in self.to_json().items()
        )
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def from_text(cls, text: str | bytes, origin: object) -> "FinishedRun":
        """Raises `InputError`, with the name of the `origin`, for anything but a whole summary."""
        try:
            stored = json.loads(text)
            if stored["summary_format"] > SUMMARY_FORMAT:
                raise InputError("it is from a newer drbench; upgrade to read it")
            known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
            known["spec"] = RunSpec.from_dict(stored["spec"])
            known["evidence"] = {Rule(key): RunEvidence.from_json(each) for key, each in stored["evidence"].items()}
            known["evaluations"] = [Evaluation(**each) for each in stored.get("evaluations", ())]
            known["trials"] = [(trial, settings) for trial, settings in stored.get("trials", ())]
            run = cls(**known)
            if (
                run.run_id != run.spec.run_id
                or not run.has_numbers_of(run)
                or not run.curves["epoch"]
                or not run.metrics.keys() >= set(COSTS)
            ):
                raise ValueError
        except InputError as error:
            raise InputError(f"{origin} cannot be read: {error}.") from None
        except (AttributeError, KeyError, TypeError, ValueError, zlib.error):
            raise InputError(f"{origin} is damaged, or is no summary of a run. Get it again from its source.") from None
        return run


def chosen_key(metric: str, rule: Rule) -> str:
    return metric if rule is Rule.PAPER else f"{metric}_{rule}"
