"""A table as LaTeX, Markdown, CSV and terminal text. The LaTeX needs only the packages booktabs and graphicx."""

import html
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from drbench.report.table import DASH, Entry, Table


def table_files(table: Table) -> dict[str, bytes]:
    """By their paths in the report's folder."""
    formats = {"tex": latex_table, "md": markdown, "csv": table_csv}
    return {f"tables/{table.name}.{suffix}": render(table).encode() for suffix, render in formats.items()}


_ROWS_A_PAGE = 36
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
    "±": r"$\pm$",
    "†": r"$^{\dagger}$",
    "‡": r"$^{\ddagger}$",
}


def latex_escape(text: str) -> str:
    line = unicodedata.normalize("NFC", " ".join(text.split()))
    return "".join(_SPECIAL.get(character) or _typeset(character) for character in line)


def _typeset(character: str) -> str:
    """Plain pdflatex stops at a character outside its fonts, so such a one is spelt as its code point."""
    base, *accents = list(unicodedata.normalize("NFD", character))
    is_accented_latin = ord(character) < 0x180 and base.isascii() and accents and "\u0328" not in accents
    if (character.isascii() and character.isprintable()) or is_accented_latin or character in "ßæÆœŒøØłŁ":
        return character
    return f"{{[}}U+{ord(character):04X}{{]}}"


def latex_table(table: Table) -> str:
    """A table that is too long for a page continues in further ones."""
    pages: list[list[str]] = [[]]
    for section in table.sections:
        heading = rf"\multicolumn{{{1 + len(table.columns)}}}{{l}}{{\textit{{{latex_escape(section.heading)}}}}}"
        for start in range(0, len(section.rows), _ROWS_A_PAGE):
            rows = section.rows[start : start + _ROWS_A_PAGE]
            if pages[-1] and len(pages[-1]) + len(rows) > _ROWS_A_PAGE:
                pages.append([])
            pages[-1] += [r"\midrule", _line(heading)] if section.heading else [r"\midrule"]
            pages[-1] += [_line(latex_escape(row.label), *map(_entry, row.entries)) for row in rows]
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for index, body in enumerate(pages):
        lines += _float(table, body, continued=index > 0)
    return "\n".join(lines) + "\n"


def latex_document(
    parts: Iterable[tuple[str, Sequence[str], Sequence[tuple[str, str]]]], files: Mapping[str, str] | None = None
) -> str:
    """Each part is a heading, its tables' names, and its figures' names with their captions.

    `files` gives the name under which a file was really written.
    """

    def file(name: str) -> str:
        return (files or {}).get(name, name)

    lines = [
        r"\documentclass{article}",
        r"\usepackage[a4paper,margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
    ]
    lines.append(r"\begin{document}")
    for heading, tables, figures in parts:
        lines.append(rf"\section*{{{latex_escape(heading)}}}")
        lines += [rf"\input{{{file(f'tables/{name}.tex')}}}" for name in tables]
        lines.append(r"\clearpage")
        for name, caption in figures:
            pdf = file(f"figures/{name}.pdf")
            picture = rf"\includegraphics[width=0.9\linewidth,height=0.6\textheight,keepaspectratio]{{{pdf}}}"
            # No \caption: its running number would contradict the titles, which follow the paper's numbers.
            text = rf"\par\smallskip\raggedright {latex_escape(caption)}"
            lines.append(rf"\begin{{figure}}[!htbp]\centering{picture}{text}\end{{figure}}")
        lines.append(r"\clearpage")
    return "\n".join([*lines, r"\end{document}"]) + "\n"


def _float(table: Table, body: list[str], continued: bool) -> list[str]:
    groups, names = table.groups(), [latex_escape(column.name) for column in table.columns]
    header = [_line("Model", *names)]
    if any(name for name, _ in groups):
        header = [
            _line("Model", *(rf"\multicolumn{{{len(span)}}}{{c}}{{{latex_escape(name)}}}" for name, span in groups)),
            " ".join(rf"\cmidrule(lr){{{span.start + 2}-{span.stop + 1}}}" for name, span in groups if name),
            _line("", *names),
        ]
    title = (
        ""
        if table.title.startswith("Table")
        else table.title.rstrip("?") + ("? " if table.title.endswith("?") else ". ")
    )
    return [
        r"\begin{table}[!htbp]",
        r"\centering",
        rf"\caption{{{'(Continued.) ' if continued else ''}{latex_escape(title + table.full_caption)}}}",
        *([] if continued else [rf"\label{{tab:{table.name}}}"]),
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * len(names)}}}",
        r"\toprule",
        *header,
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\par\smallskip{{\footnotesize {latex_escape(' '.join(table.notes))}\par}}",
        r"\end{table}",
    ]


def _line(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _entry(entry: Entry) -> str:
    text = latex_escape(entry.text.replace(" ± ", "±"))
    text = rf"\textbf{{{text}}}" if entry.bold else text
    return rf"{text}\,{{\scriptsize({entry.aside})}}" if entry.aside else text


def markdown(table: Table) -> str:
    def line(*cells: str) -> str:
        return f"| {' | '.join(cells)} |"

    def shown(entry: Entry) -> str:
        return f"**{_markdown_escape(entry.plain)}**" if entry.bold else _markdown_escape(entry.plain)

    lines = [f"**{_markdown_escape(table.title)}**: {_markdown_escape(table.full_caption)}", ""]
    lines += [line("Model", *map(_markdown_escape, _headings(table))), line(":--", *[":-:"] * len(table.columns))]
    for section in table.sections:
        if section.heading:
            lines.append(line(f"*{_markdown_escape(section.heading)}*", *[""] * len(table.columns)))
        lines += [line(_markdown_escape(row.label), *map(shown, row.entries)) for row in section.rows]
    return "\n".join([*lines, "", _markdown_escape(" ".join(table.notes))]) + "\n"


def table_csv(table: Table) -> str:
    """Numbers at full precision, each in a column of its own. The caption keeps the caveats with them."""
    rows = [(section.heading, row) for section in table.sections for row in section.rows]
    columns: dict[str, list[object]] = {"section": [name for name, _ in rows]}
    columns["model"] = [row.name_in_paper or row.label for _, row in rows]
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


def _as_text(value: object) -> object:
    """A spreadsheet would run a name such as =1+1 as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _headings(table: Table) -> list[str]:
    return [f"{column.group} {column.name}".strip() for column in table.columns]


def _markdown_escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(" ".join(text.split()), quote=False))


def print_table(table: Table, console: Console) -> None:
    """Without its notes. One that is too wide is split between its groups of columns, so that no number is cut."""
    console.print(Text(table.title, "bold"), plain_text(table.caption), sep="\n")
    groups, unbounded = list[tuple[str, range]](), console.options.update_width(10_000)
    for name, span in table.groups():
        groups += [(name, span)] if name else [("", range(index, index + 1)) for index in span]
    while groups:
        count = len(groups)
        while count > 1 and console.measure(_grid(table, groups[:count]), options=unbounded).maximum > console.width:
            count -= 1
        console.print(_grid(table, groups[:count]))
        groups = groups[count:]


def plain_text(text: str, style: str = "") -> Text:
    """On one line, and without the characters that a terminal would obey."""
    return Text("".join(character if character.isprintable() else " " for character in text), style)


def _grid(table: Table, groups: list[tuple[str, range]]) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False)
    grid.add_column("Model", overflow="fold")
    is_grouped = any(name for name, _ in groups)
    for name, span in groups:
        for index in span:
            group = plain_text(name if index == span.start else "")
            heading = plain_text(table.columns[index].name)
            grid.add_column(Text.assemble(group, "\n", heading) if is_grouped else heading, overflow="fold")
    for section in table.sections:
        if section.heading:
            grid.add_row(plain_text(section.heading, "italic"))
        for row in section.rows:
            entries = (row.entries[index] for _, span in groups for index in span)
            grid.add_row(
                plain_text(row.label), *(plain_text(entry.plain, "bold" if entry.bold else "") for entry in entries)
            )
    return grid
