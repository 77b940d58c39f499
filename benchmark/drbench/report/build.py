"""Writes a report from a results folder."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from drbench.plan.study import Study
from drbench.report.chapter import Chapter
from drbench.report.effects import effects_of
from drbench.report.figures import draw
from drbench.report.findings import means_of
from drbench.report.formats import latex_document, table_files, to_csv
from drbench.report.frames import comparisons_frame, pairs_frame, runs_frame, settings_frame
from drbench.report.means import listing
from drbench.report.page import render_page
from drbench.report.verdicts import Verdicts, judge
from drbench.report.worst_cases import worst_case_files
from drbench.results import migrate
from drbench.results.folder import RunFolder
from drbench_datasets.files import atomic, remove_scratch_files, sha256_of

_MANIFEST = ".written"
_FOLDERS = (".", "tables", "figures", "worst-cases")
_ANY = "*"


@dataclass(frozen=True)
class Report:
    chapters: list[Chapter]
    unfinished: list[RunFolder]
    warnings: list[str]
    page: str
    """The page's file name, which is index.html unless the user has a file of that name."""


def write_report(study: Study, out: Path, *, umap: bool = True, worst_cases: bool = False) -> Report:
    """Write the study's tables, figures and page into `out`. No file that the user wrote or edited is replaced."""
    results, verdicts = judge(study)
    no_umap = "" if umap else "they were not asked for"
    if umap and not find_spec("umap"):
        no_umap = "they need the umap extra (pip install '.[umap]' in drbench's folder)"
    warnings, chapters = [*results.warnings], list[Chapter]()
    cases = worst_case_files([each.comparison for each in verdicts], warnings.append) if worst_cases else {}
    for each in sorted(verdicts, key=_importance):
        chapter = Chapter(each, effects := effects_of(each), draw(each, effects, no_umap), no_umap)
        if any(other.title == chapter.title for other in chapters):
            chapter.title += f" ({each.comparison.name})"
        chapters.append(chapter)
    known = {name for each in chapters for name in (each.comparison.name, *each.comparison.datasets)}
    strays = (name for name in study.sections | study.about if name not in known)
    warnings += listing("The study has words for {}, but no section or dataset has such a name.", strays)
    files = {
        "runs.csv": to_csv(runs_frame(results.runs, study.reading, results.standing.superseded)).encode(),
        "comparisons.csv": to_csv(comparisons_frame(verdicts)).encode(),
        "pairs.csv": to_csv(pairs_frame(verdicts)).encode(),
        "settings.csv": to_csv(settings_frame(verdicts)).encode(),
    }
    for chapter in chapters:
        for table in chapter.tables:
            files |= table_files(table)
        for picture in chapter.pictures:
            files |= {f"figures/{picture.name}.pdf": picture.pdf, f"figures/{picture.name}.png": picture.png}
    files["index.html"] = render_page(chapters, files, results).encode()
    files |= cases
    folder = ReportFolder(out)
    names = {name: folder.free_name(name, content) for name, content in files.items()}
    files["report.tex"] = latex_document(chapters, names).encode()
    names["report.tex"] = folder.free_name("report.tex", files["report.tex"])
    folder.replace_files({names[name]: content for name, content in files.items()})
    moved = {old: new for old, new in names.items() if old != new}
    warnings += [f"{out / old} is your own, so it is kept, and the new one is {new}." for old, new in moved.items()]
    return Report(chapters, results.unfinished, warnings, names["index.html"])


class ReportFolder:
    """Writes a report's files into a folder that may hold the user's own."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._manifest = path / _MANIFEST
        lines = self._manifest.read_text(errors="replace").splitlines() if self._manifest.exists() else []
        self._digests = {name: digest for name, _, digest in (line.partition(" ") for line in lines)}

    def free_name(self, name: str, content: bytes) -> str:
        """Return the name itself, or another if a file that the user wrote or edited has it."""
        path = self._path / name
        if not path.exists() or self._is_ours(name) or (path.is_file() and path.read_bytes() == content):
            return name
        return self.free_name(str(PurePosixPath(name).with_suffix(f".drbench{path.suffix}")), content)

    def replace_files(self, files: Mapping[str, bytes]) -> None:
        """Remove what an earlier report wrote and this one does not, so that no stale table passes for current."""
        for folder in _FOLDERS:
            remove_scratch_files(self._path / folder)
        present = (path for folder in _FOLDERS for path in (self._path / folder).glob("*"))
        names = (path.relative_to(self._path).as_posix() for path in present)
        stale = [name for name in names if name not in files and self._is_ours(name)]
        self._list(dict.fromkeys((*files, *stale), _ANY))  # until every file is replaced, one may have either content
        for name, content in files.items():
            _write(self._path / name, content)
        for name in stale:
            (self._path / name).unlink()
        self._list({name: hashlib.sha256(content).hexdigest() for name, content in files.items()})

    def _is_ours(self, name: str) -> bool:
        path = self._path / name
        if name not in self._digests or not path.is_file():
            return False
        if not self._digests[name]:
            return migrate.is_unedited_report_file(path, self._manifest)
        return self._digests[name] in (_ANY, sha256_of(path))

    def _list(self, digests: Mapping[str, str]) -> None:
        _write(self._manifest, "".join(f"{name} {digest}\n" for name, digest in digests.items()).encode())


def _importance(verdicts: Verdicts) -> tuple[int, ...]:
    """One seed never leads. Then come the study's order, the D-ODR paper's recipe, real data, and the most runs."""
    comparison = verdicts.comparison
    is_papers = comparison.profile == "paper" and comparison.protocol.is_papers
    place = [*comparison.study.sections, comparison.name].index(comparison.name)
    return not means_of(verdicts, *verdicts.grid), place, not is_papers, bool(comparison.warning), -len(comparison.runs)


def _write(path: Path, content: bytes) -> None:
    with atomic(path, durable=False) as scratch:
        scratch.write_bytes(content)
