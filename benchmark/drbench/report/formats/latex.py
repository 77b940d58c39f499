"""Tables as LaTeX fragments, which need only the packages booktabs and graphicx."""

import unicodedata

from drbench.report.table import METRICS, Figure, Row, Table

_SPECIAL = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # which a preceding \\ would take for its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
}


def escape(text: str) -> str:
    return "".join(_SPECIAL.get(character) or _typeset(character) for character in unicodedata.normalize("NFC", text))


def _typeset(character: str) -> str:
    """Plain pdflatex stops at a character outside its fonts, so such a one is spelt as its code point."""
    base, *accents = list(unicodedata.normalize("NFD", character))
    is_accented_latin = ord(character) < 0x180 and base.isascii() and accents and "\u0328" not in accents
    if (character.isascii() and character.isprintable()) or is_accented_latin or character in "ßæÆœŒøØłŁ":
        return character
    return f"{{[}}U+{ord(character):04X}{{]}}"


def render(table: Table) -> str:
    width = len(METRICS)
    columns = 1 + width * len(table.datasets)
    headings = (rf"\multicolumn{{{width}}}{{c}}{{{escape(title)}}}" for title in table.datasets)
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{escape(table.caption)}}}",
        rf"\label{{tab:{table.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * (columns - 1)}}}",
        r"\toprule",
        _line("Model", *headings),
        " ".join(rf"\cmidrule(lr){{{first}-{first + width - 1}}}" for first in range(2, columns + 1, width)),
        _line("", *(list(METRICS.values()) * len(table.datasets))),
    ]
    for section in table.sections:
        lines.append(r"\midrule")
        if section.heading:
            lines.append(_line(rf"\multicolumn{{{columns}}}{{l}}{{\textit{{{escape(section.heading)}}}}}"))
        lines += [_line(_label(row), *map(_figure, row.figures)) for row in section.rows]
    notes = escape(" ".join(table.notes))
    lines += [r"\bottomrule", r"\end{tabular}}", rf"\par\smallskip{{\footnotesize {notes}\par}}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _line(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _label(row: Row) -> str:
    mark = f"$^{{{escape(row.mark).strip('$')}}}$" if row.mark else ""
    return escape(row.title) + mark + (f" ({escape(row.detail)})" if row.detail else "")


def _figure(figure: Figure | None) -> str:
    if figure is None:
        return "--"
    text = f"{figure.mean:.1f}".replace("-", "$-$") + (
        "" if figure.deviation is None else rf"$\pm${figure.deviation:.1f}"
    )
    text = rf"\textbf{{{text}}}" if figure.best else text
    return rf"{text}\,{{\scriptsize({figure.shortfall})}}" if figure.shortfall else text
