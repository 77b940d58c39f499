"""Outside `--debug` nobody could answer a debugger, so a breakpoint fails instead of waiting for ever."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class Breakpoint(Exception):
    pass


def _refuse(*_: object, **__: object) -> NoReturn:
    caller = sys._getframe(1)
    raise Breakpoint(
        f"there is a breakpoint in {caller.f_code.co_filename}, line {caller.f_lineno}. Remove it, or stop there "
        "on real batches with `bench run --debug`"
    )


@contextmanager
def no_breakpoints() -> Iterator[None]:
    import pdb

    hook, set_trace = sys.breakpointhook, pdb.set_trace
    pdb.set_trace = _refuse
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = _refuse
    try:
        yield
    finally:
        sys.breakpointhook, pdb.set_trace = hook, set_trace
