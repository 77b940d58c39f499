"""Writes a report from a results folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from drbench.report.chapter import Chapter, write_chapter
from drbench.report.figures.style import method_colours
from drbench.report.formats import latex, plain
from drbench.report.formats.comparisons_csv import comparisons_frame
from drbench.report.formats.page import render_page
from drbench.report.formats.runs_csv import runs_frame
from drbench.report.verdicts import judge
from drbench.selection import Rule
from drbench.store import RunFolder, Store
from drbench.suites import DEFAULT_BASELINE, DEFAULT_MARGIN
from drbench_datasets.files import atomic

_MANIFEST = ".written"


@dataclass(frozen=True)
class Report:
    chapters: list[Chapter]
    unfinished: list[RunFolder]


def write_report(
    store: Store,
    out: Path,
    rule: Rule = Rule.PAPER,
    baseline: str = DEFAULT_BASELINE,
    *,
    umap: bool = True,
    margin: float = DEFAULT_MARGIN,
) -> Report:
    tracker, verdicts = judge(store, rule, baseline, margin)
    unfinished = [folder for folder in store.folders() if not folder.is_done()]
    no_umap = "" if umap else "they were not asked for"
    if umap and not find_spec("umap"):
        no_umap = "they need the umap extra (pip install '.[umap]' in drbench's folder)"

    comparisons = [each.comparison for each in verdicts]
    colours = method_colours(row.method for comparison in comparisons for row in comparison.all_rows)
    chapters = [write_chapter(each, tracker, colours, no_umap) for each in verdicts]
    parts = [
        (
            chapter.title,
            [table.name for table in chapter.tables],
            [(p.name, f"{p.title}. {p.caption}") for p in chapter.pictures],
        )
        for chapter in chapters
    ]
    texts = {
        "index.html": render_page(chapters, unfinished),
        "report.tex": latex.document(parts),
        "runs.csv": plain.to_csv(runs_frame(comparisons, rule)),
        "comparisons.csv": plain.to_csv(comparisons_frame(verdicts)),
    }
    formats = {"tex": latex.render, "md": plain.markdown, "csv": plain.table_csv}
    for table in (table for chapter in chapters for table in chapter.tables):
        texts |= {f"tables/{table.name}.{suffix}": render(table) for suffix, render in formats.items()}
    files = {name: text.encode() for name, text in texts.items()}
    for picture in (picture for chapter in chapters for picture in chapter.pictures):
        files |= {f"figures/{picture.name}.pdf": picture.pdf, f"figures/{picture.name}.png": picture.png}
    _replace_files(out, files)
    return Report(chapters, unfinished)


def _replace_files(out: Path, files: Mapping[str, bytes]) -> None:
    """Remove what an earlier report wrote and this one does not, so that no stale table passes for a current one."""
    manifest = out / _MANIFEST
    earlier = set(manifest.read_text().split()) if manifest.exists() else set()
    for name, content in {**files, _MANIFEST: "\n".join(files).encode()}.items():
        with atomic(out / name, durable=False) as scratch:
            scratch.write_bytes(content)
    for path in [*out.glob("tables/*"), *out.glob("figures/*")]:
        if path.relative_to(out).as_posix() in earlier - files.keys():
            path.unlink()
