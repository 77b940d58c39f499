"""Writes a report from a results folder."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from drbench.errors import InputError
from drbench.report.chapter import Chapter, write_chapter
from drbench.report.files import ReportFolder
from drbench.report.formats import latex, plain
from drbench.report.formats.comparisons_csv import comparisons_frame
from drbench.report.formats.page import render_page
from drbench.report.formats.runs_csv import runs_frame
from drbench.report.formats.table_files import table_files
from drbench.report.verdicts import judge
from drbench.report.worst_cases import worst_case_files
from drbench.selection import Rule
from drbench.store import RunFolder, Store
from drbench.study import Study
from drbench.summary.evidence import DEFAULT_SPECIFICITY, SPECIFICITIES


@dataclass(frozen=True)
class Report:
    chapters: list[Chapter]
    unfinished: list[RunFolder]
    warnings: list[str] = field(default_factory=list)
    page: str = "index.html"


def write_report(
    store: Store,
    out: Path,
    rule: Rule | None = None,
    baseline: str | None = None,
    *,
    umap: bool = True,
    margin: float | None = None,
    study: Study | None = None,
    specificity: int | None = None,
    worst_cases: bool = False,
    data: Path | None = None,
) -> Report:
    """What is None comes from the study, or else has its default. `data` has the images of the worst cases."""
    if specificity is None:
        specificity = (study or Study()).report.get("specificity", DEFAULT_SPECIFICITY)
    if specificity not in SPECIFICITIES:
        raise InputError(
            f"--specificity takes a whole percent from {SPECIFICITIES[0]} to {SPECIFICITIES[-1]}, not {specificity!r}."
        )
    results, verdicts = judge(store, rule, baseline, margin, study)
    no_umap = "" if umap else "they were not asked for"
    if umap and not find_spec("umap"):
        no_umap = "they need the umap extra (pip install '.[umap]' in drbench's folder)"

    comparisons, methods = [each.comparison for each in verdicts], sorted({run.spec.method for run in results.runs})
    warnings = [*results.warnings]
    cases = worst_case_files(comparisons, store, data, warnings.append) if worst_cases else {}
    chapters = [write_chapter(each, store, methods, no_umap, specificity) for each in verdicts]
    chapters.sort(key=_importance)
    parts = [
        (
            chapter.title,
            [table.name for table in chapter.tables],
            [(p.name, f"{p.title}. {p.caption}") for p in chapter.pictures],
        )
        for chapter in chapters
    ]
    files = {
        "runs.csv": plain.to_csv(runs_frame(comparisons, comparisons[0].rule)).encode(),
        "comparisons.csv": plain.to_csv(comparisons_frame(verdicts)).encode(),
    }
    for chapter in chapters:
        for table in chapter.tables:
            files |= table_files(table)
        for picture in chapter.pictures:
            files |= {f"figures/{picture.name}.pdf": picture.pdf, f"figures/{picture.name}.png": picture.png}
    files["index.html"] = render_page(chapters, files, results.unfinished, results.warnings).encode()
    files |= cases
    folder = ReportFolder(out)
    names = {name: folder.free_name(name, content) for name, content in files.items()}
    files["report.tex"] = latex.document(parts, names).encode()
    names["report.tex"] = folder.free_name("report.tex", files["report.tex"])
    folder.replace_files({names[name]: content for name, content in files.items()})
    kept = [
        f"{out / old} is your own, so it is kept, and the new one is {new}." for old, new in names.items() if old != new
    ]
    return Report(chapters, results.unfinished, warnings + kept, names["index.html"])


def _importance(chapter: Chapter) -> tuple[bool, bool, int]:
    """The D-ODR paper's recipe leads, and otherwise the largest comparison that measures something."""
    comparison = chapter.comparison
    is_papers = comparison.profile == comparison.protocol == "paper"
    return not is_papers, bool(comparison.warning), -sum(len(cell.runs) for cell in comparison.cells.values())
