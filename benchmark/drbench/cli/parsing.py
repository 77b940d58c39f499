"""An option that takes one value and is given twice never loses the first in silence."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from drbench.cli import output
from drbench.errors import InputError


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option, times in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if times > 1 and not option.multiple and not getattr(option, "is_flag", False):
                if option.name == "results":
                    raise InputError("--results takes one folder. To join two, use `bench pack` and `bench unpack`.")
                output.warn(f"{option.opts[0]} is given {times} times, and only the last counts.")
        return super().parse_args(ctx, args)
