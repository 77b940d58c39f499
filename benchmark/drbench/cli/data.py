"""`bench data`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from drbench.cli import output
from drbench.cli.options import DATA, Data, expand_home
from drbench.errors import unknown
from drbench_datasets.cards import CARDS, PAPER_DATASETS, Card

app = typer.Typer(help="Build the data root.", no_args_is_help=True)


@app.command()
def prepare(
    name: Annotated[str, typer.Argument(help="See `bench list`.")],
    source: Annotated[Path, typer.Option("--from", metavar="DIR", callback=expand_home, help="The publisher's files.")],
    splits: Annotated[Path, typer.Option(metavar="DIR", callback=expand_home, help="GDRBench's split lists.")],
    data: Data = DATA,
) -> None:
    """Crop a public dataset into the data root, with GDRBench's splits."""
    from drbench_datasets.prepare import prepare
    from drbench_datasets.root import Root

    card = _card(name)
    with output.progress_bars() as progress:
        entries = prepare(card, source, splits, Root(data), progress)
    counts = Counter(entry.split for entry in entries)
    output.say(
        f"{card.title} is ready in {data}: {counts['train']:,} training and {counts['crossval']:,} validation images."
    )


@app.command()
def generate(
    names: Annotated[list[str] | None, typer.Argument(help="The default is the paper's four.")] = None,
    data: Data = DATA,
) -> None:
    """Write synthetic stand-ins for datasets, to try a grid before the real images arrive."""
    from drbench_datasets.root import Root
    from drbench_datasets.synthetic import generate

    for card in [_card(name) for name in names or PAPER_DATASETS]:
        generate(Root(data), card.name)
        output.say(f"A synthetic {card.name} is in {data}.")


def _card(name: str) -> Card:
    if name.casefold() not in CARDS:
        raise unknown("dataset", name, CARDS)
    return CARDS[name.casefold()]
