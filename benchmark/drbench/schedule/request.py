"""What a user asks `bench run` for."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drbench.study import Study
from drbench.suites import DEFAULT_SEEDS


@dataclass(frozen=True)
class Request:
    """The flags of `bench run`, as typed."""

    methods: str | None = None
    datasets: str | None = None
    backbones: str | None = None
    seeds: str = DEFAULT_SEEDS
    profile: str = "paper"
    assignments: Sequence[str] = ()
    suite: str | None = None
    plugins: Sequence[Path] = ()
    protocol: str = "paper"
    tune: int | None = None

    @classmethod
    def of(
        cls, flags: Mapping[str, Any], assignments: Sequence[str], plugins: Sequence[Path], study: Study | None
    ) -> "Request":
        """From flags by name. The given assignments and plugins come after a study's, and override them."""
        if study:
            targets = {text.partition("=")[0].strip() for text in assignments}
            own = (text for text in study.assignments if text.partition("=")[0].rpartition(".")[2] not in targets)
            assignments, plugins = (*own, *assignments), (*study.plugins, *plugins)
        names = ("methods", "datasets", "seeds", "profile", "suite", "protocol", "tune")
        given = {name: flags[name] for name in names if name in flags}
        return cls(backbones=flags.get("backbone"), assignments=assignments, plugins=plugins, **given)

    @property
    def command(self) -> str:
        """The one that asks for the same runs."""
        flags = [
            *{"methods": self.methods, "suite": self.suite, "datasets": self.datasets}.items(),
            *{"backbone": self.backbones, "seeds": self.seeds, "profile": self.profile}.items(),
            *{"protocol": self.protocol, "tune": self.tune}.items(),
            *(("set", text) for text in self.assignments),
            *(("plugin", path) for path in self.plugins),
        ]
        words = (word for flag, value in flags if value is not None for word in (f"--{flag}", str(value)))
        return shlex.join(["bench", "run", *words])
