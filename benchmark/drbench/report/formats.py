"""Writes tables and chapters as LaTeX, Markdown, CSV and terminal text. A table needs only booktabs and graphicx."""

import html
import re
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from drbench.report.chapter import Chapter
from drbench.report.findings import largest_effects
from drbench.report.table import DASH, Column, Entry, Table

_ROWS_A_PAGE, _WORDY_ROWS_A_PAGE = 36, 15
_ASIDE_WIDTH = 24
_SPECIAL = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # which a preceding \\ would take for its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "–": "--",
    "−": "$-$",
    "→": r"$\rightarrow$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "≈": r"$\approx$",
    "±": r"$\pm$",
    "†": r"$^{\dagger}$",
    "‡": r"$^{\ddagger}$",
}


def table_files(table: Table) -> dict[str, bytes]:
    """A table in each format, by the file's path in the report's folder."""
    formats = {"tex": latex_table, "md": markdown, "csv": table_csv}
    return {f"tables/{table.name}.{suffix}": render(table).encode() for suffix, render in formats.items()}


def latex_table(table: Table) -> str:
    """A table as LaTeX. One that is too long for a page continues in further floats, as does each wordy metric."""
    parts, rows_a_page = [table], _ROWS_A_PAGE
    if any(len(entry.aside) > _ASIDE_WIDTH for row in table.rows for entry in row.entries):
        headings = [each.group.partition(",")[0] for each in table.columns]
        metrics = [next(filter(None, headings[n::-1]), "") for n in range(len(headings))]  # a blank one joins the last
        parts, rows_a_page = table.split(lambda own: len({metrics[n] for n in own}) == 1), _WORDY_ROWS_A_PAGE
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for part in parts:
        for body in _pages(part, rows_a_page):
            lines += _float(part, body, continued=len(lines) > 1)
    return "\n".join(lines) + "\n"


def latex_document(chapters: Sequence[Chapter], names: Mapping[str, str]) -> str:
    """A document with all tables and figures. `names` gives the name under which each file was really written."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[a4paper,margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\begin{document}",
    ]
    for chapter in chapters:
        lines.append(rf"\section*{{{_latex_escape(chapter.title)}}}")
        lines += [rf"\input{{{names[f'tables/{table.name}.tex']}}}" for table in chapter.tables]
        lines.append(r"\clearpage")
        for picture in chapter.pictures:
            pdf = names[f"figures/{picture.name}.pdf"]
            image = rf"\includegraphics[width=0.9\linewidth,height=0.6\textheight,keepaspectratio]{{{pdf}}}"
            # No \caption: its running number would contradict the titles, which follow the paper's numbers.
            text = rf"\par\smallskip\raggedright {_latex_escape(f'{picture.title}. {picture.caption}')}"
            lines.append(rf"\begin{{figure}}[!htbp]\centering{image}{text}\end{{figure}}")
        lines.append(r"\clearpage")
    return "\n".join([*lines, r"\end{document}"]) + "\n"


def markdown(table: Table) -> str:
    def line(*cells: str) -> str:
        return f"| {' | '.join(cells)} |"

    def shown(entry: Entry) -> str:
        return f"**{_markdown_escape(entry.plain)}**" if entry.bold else _markdown_escape(entry.plain)

    lines = [f"**{_markdown_escape(table.title)}**: {_markdown_escape(table.full_caption)}", ""]
    lines += [line(table.corner, *map(_markdown_escape, _headings(table))), line(":--", *[":-:"] * len(table.columns))]
    for section in table.sections:
        if section.heading:
            lines.append(line(f"*{_markdown_escape(section.heading)}*", *[""] * len(table.columns)))
        lines += [line(_markdown_escape(row.label), *map(shown, row.entries)) for row in section.rows]
    return "\n".join([*lines, "", _markdown_escape(" ".join(table.notes))]) + "\n"


def table_csv(table: Table) -> str:
    """A table as CSV, with each number at full precision in a column of its own, and the caveats in a caption."""
    rows = [(section.heading, row) for section in table.sections for row in section.rows]
    columns: dict[str, list[object]] = {"section": [name for name, _ in rows]}
    columns[table.corner.lower()] = [row.name_in_paper or row.label for _, row in rows]
    for index, heading in enumerate(_headings(table)):
        while heading in (*columns, "caption"):  # a dataset may be called Mean
            heading += "_"
        entries = [row.entries[index] for _, row in rows]
        suffixes = dict.fromkeys(suffix for entry in entries for suffix in entry.numbers)
        for suffix in suffixes:
            columns[f"{heading} {suffix}".strip()] = [entry.numbers.get(suffix) for entry in entries]
        if not suffixes:
            columns[heading] = [None if entry is DASH else entry.text for entry in entries]
    return to_csv(pd.DataFrame({**columns, "caption": " ".join([table.full_caption, *table.notes])}, dtype=object))


def to_csv(frame: pd.DataFrame) -> str:
    texts = frame.astype(object).apply(lambda column: pd.Series(map(_as_text, column), dtype=object))
    return texts.rename(columns=_as_text).to_csv(index=False, lineterminator="\n")


def print_chapters(chapters: Sequence[Chapter], console: Console) -> None:
    """Print the answers, means and verdicts. A note is printed once, and not at all if it is among the warnings."""
    said = {warning for chapter in chapters for warning in chapter.warnings}
    for chapter in chapters:
        tables = [*chapter.tables[0].as_shown, *chapter.tables_of("differences", "subgroups", "leaders")]
        console.print(Text(chapter.title, "bold underline"), _plain_text(tables[0].conditions, "dim"), "", sep="\n")
        for table in tables:  # the caption names the datasets, so their number is news only where it varies
            is_plain = table.columns[-1] == Column("", "Datasets") and len({r.entries[-1].text for r in table.rows}) < 2
            print_table(table.with_columns(range(len(table.columns) - is_plain)), console)
        for sentence in chapter.answer + largest_effects(chapter.comparison, chapter.effects):
            console.print(_plain_text(sentence, "bold"))
        console.print()
        for note in (note for table in tables for note in table.notes if note not in said):
            console.print(_plain_text(note, "dim"))
            said.add(note)
        console.print()


def print_table(table: Table, console: Console) -> None:
    """Print a table without its notes. A wide one is split between its groups of columns, so no number is cut."""
    console.print(Text(table.title, "bold"), _plain_text(table.caption), sep="\n")
    unbounded = console.options.update_width(10_000)

    def fits(columns: list[int]) -> bool:
        return console.measure(_grid(table.with_columns(columns)), options=unbounded).maximum <= console.width

    console.print(*map(_grid, table.split(fits)))


def _latex_escape(text: str) -> str:
    line = unicodedata.normalize("NFC", " ".join(text.split()))
    return "".join(_SPECIAL.get(character) or _typeset(character) for character in line)


def _typeset(character: str) -> str:
    """Plain pdflatex stops at a character outside its fonts, so such a one is spelt as its code point."""
    base, *accents = list(unicodedata.normalize("NFD", character))
    is_accented_latin = ord(character) < 0x180 and base.isascii() and accents and "\u0328" not in accents
    if (character.isascii() and character.isprintable()) or is_accented_latin or character in "ßæÆœŒøØłŁ":
        return character
    return f"{{[}}U+{ord(character):04X}{{]}}"


def _pages(table: Table, rows_a_page: int) -> list[list[str]]:
    pages: list[list[str]] = [[]]
    for section in table.sections:
        heading = rf"\multicolumn{{{1 + len(table.columns)}}}{{l}}{{\textit{{{_latex_escape(section.heading)}}}}}"
        for start in range(0, len(section.rows), rows_a_page):
            rows = section.rows[start : start + rows_a_page]
            if pages[-1] and len(pages[-1]) + len(rows) > rows_a_page:
                pages.append([])
            pages[-1] += [r"\midrule", _line(heading)] if section.heading else [r"\midrule"]
            pages[-1] += [_line(_latex_escape(row.label), *map(_entry, row.entries)) for row in rows]
    return pages


def _float(table: Table, body: list[str], continued: bool) -> list[str]:
    groups, names = table.groups(), [_latex_escape(column.name) for column in table.columns]
    header = [_line(table.corner, *names)]
    if any(name for name, _ in groups):
        header = [
            _line(table.corner, *(rf"\multicolumn{{{len(span)}}}{{c}}{{{_latex_escape(n)}}}" for n, span in groups)),
            " ".join(rf"\cmidrule(lr){{{span.start + 2}-{span.stop + 1}}}" for name, span in groups if name),
            _line("", *names),
        ]
    stop = " " if table.title.endswith("?") else ". "
    title = "" if table.title.startswith("Table") else table.title + stop
    return [
        r"\begin{table}[!htbp]",
        r"\centering",
        rf"\caption{{{'(Continued.) ' if continued else ''}{_latex_escape(title + table.full_caption)}}}",
        *([] if continued else [rf"\label{{tab:{table.name}}}"]),
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * len(names)}}}",
        r"\toprule",
        *header,
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\par\smallskip{{\footnotesize {_latex_escape(' '.join(table.notes))}\par}}",
        r"\end{table}",
    ]


def _line(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _entry(entry: Entry) -> str:
    text = _latex_escape(entry.text.replace(" ± ", "±"))
    text = rf"\textbf{{{text}}}" if entry.bold else text
    if len(entry.aside) > _ASIDE_WIDTH:  # on one line it would shrink the whole table
        lines = (rf"\scriptsize {_latex_escape(line)}" for line in textwrap.wrap(entry.aside, _ASIDE_WIDTH))
        return r"\begin{tabular}[t]{@{}c@{}}" + r"\\[-3pt]".join([text, *lines]) + r"\end{tabular}"
    return rf"{text}\,{{\scriptsize({_latex_escape(entry.aside)})}}" if entry.aside else text


def _markdown_escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(" ".join(text.split()), quote=False))


def _headings(table: Table) -> list[str]:
    return [f"{column.group} {column.name}".strip() for column in table.columns]


def _as_text(value: object) -> object:
    """Quote a name such as =1+1, which a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _grid(table: Table) -> Grid:
    grid, starts = Grid(box=box.SIMPLE_HEAD, pad_edge=False), {span.start: name for name, span in table.groups()}
    for index, name in enumerate([table.corner, *(column.name for column in table.columns)], -1):
        group = [_plain_text(starts.get(index, "")), Text("\n")] if any(starts.values()) else []
        grid.add_column(Text.assemble(*group, _plain_text(name)), overflow="fold")
    for section in table.sections:
        if section.heading:
            grid.add_row(_plain_text(section.heading, "italic"))
        for row in section.rows:
            entries = (_plain_text(entry.plain, "bold" if entry.bold else "") for entry in row.entries)
            grid.add_row(_plain_text(row.label), *entries)
    return grid


def _plain_text(text: str, style: str = "") -> Text:
    """Put text on one line, without the characters that a terminal would obey."""
    return Text("".join(character if character.isprintable() else " " for character in text), style)
