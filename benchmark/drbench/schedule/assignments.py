"""`--set [SCOPE.]KEY=V[,V...]`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from drbench.backbones import BACKBONES, TIMM_PREFIX, backbone_card
from drbench.errors import InputError, unknown
from drbench.locations import expand_home
from drbench.settings import field_names, split_list
from drbench.spec import SHARED_KEYS, WEIGHTS
from drbench_datasets.files import fold

if TYPE_CHECKING:
    from drbench_methods.registry import Registered


@dataclass(frozen=True)
class Assignment:
    scope: str | None
    """The one method or backbone that it is for."""
    key: str
    values: tuple[str, ...]
    is_own: bool = False
    """Whether it means the methods' own setting of that name, and not the shared one."""

    @property
    def target(self) -> str:
        return f"{self.scope}.{self.key}" if self.scope else self.key

    def reaches(self, method: "Registered", backbone: str) -> bool:
        name = fold(method.preset.name)
        keys = field_names(method.method.Config) if self.is_own and self.scope != name else keys_of(method)
        return self.scope in (None, name, backbone) and self.key in keys


def keys_of(method: "Registered") -> tuple[str, ...]:
    return (*SHARED_KEYS, *field_names(method.method.Config))


def parse_assignment(text: str, methods: Mapping[str, "Registered"]) -> Assignment:
    return read_assignment(text, {name: keys_of(method) for name, method in methods.items()}, methods)


def read_assignment(text: str, methods: Mapping[str, Collection[str]], asked: Collection[str]) -> Assignment:
    """`methods` has each one's own settings. An error offers those of the methods in `asked`."""
    target, _, listed = (part.strip() for part in text.partition("="))
    is_path = target.endswith(WEIGHTS) and listed and expand_home(listed).exists()  # it may hold a comma
    values = (listed,) if is_path else split_list(listed)
    if not target or not values:
        raise InputError(f"--set takes KEY=VALUE, such as epochs=10 or lambda=0.5,1, not '{text}'.")
    scope, _, key = target.rpartition(".")
    scope = backbone_card(scope).name if scope.startswith(TIMM_PREFIX) else fold(scope)
    if scope and scope not in methods and scope not in BACKBONES and not scope.startswith(TIMM_PREFIX):
        raise unknown("method or backbone", scope, [*methods, *BACKBONES])
    if key not in SHARED_KEYS and not any(key in methods[name] for name in ([scope] if scope in methods else methods)):
        own = (key for name in ([scope] if scope in methods else asked) for key in methods[name])
        raise unknown(
            f"setting of {scope}" if scope in methods else "setting", key, dict.fromkeys([*SHARED_KEYS, *own])
        )
    return Assignment(scope or None, key, values)
