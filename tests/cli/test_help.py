import re

import pytest
from typer.main import get_command

from drbench.cli import app
from support import command


def commands(parser, *words):
    yield words
    for name, child in getattr(parser, "commands", {}).items():
        yield from commands(child, *words, name)


def help_of(*words):
    return re.sub(r"\x1b\[[0-9;]*m", "", command(*words, "--help"))


@pytest.mark.parametrize("words", list(commands(get_command(app))), ids=" ".join)
def test_help_shows_no_python_type_and_no_brace(words):
    said = help_of(*words)
    assert "--help" in said and not re.search(r"<[a-z]|[{}]|\bNone\b", said)


@pytest.mark.parametrize(
    "usage",
    [
        "predict [OPTIONS] RUN_ID[,RUN_ID...] PATH...",
        "import [OPTIONS] FILE...",
        "clean [OPTIONS] [RUN_ID...]",
        "data add [OPTIONS] NAME",
        "data generate [OPTIONS] [NAME...]",
    ],
)
def test_the_usage_line_has_the_usual_notation(usage):
    assert f"Usage: bench {usage} " in help_of(*usage.partition(" [")[0].split())


def test_the_baselines_notation_is_not_taken_for_markup():
    assert "METHOD[@BACKBONE][,KEY=VALUE]" in help_of("report")
