"""Warns when an option that takes one value is given twice."""

from collections import Counter
from typing import Any

from drbench.cli import output
from drbench.cli.help import PlainCommand
from drbench.errors import InputError


class StrictCommand(PlainCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option, times in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if times > 1 and not option.multiple and not getattr(option, "is_flag", False):
                if option.name == "results":
                    raise InputError("--results takes one folder. To join two, use `bench pack` and `bench unpack`.")
                output.warn(f"{option.opts[0]} is given {times} times, and only the last counts.")
        return super().parse_args(ctx, args)
