"""What a comparison shows, in sentences."""

import statistics
from collections.abc import Sequence

from drbench.report.analysis.contrasts import Contrast
from drbench.report.analysis.evidence import Evidence
from drbench.report.cells import METRICS, Comparison
from drbench.report.tables.differences import with_interval
from drbench.report.tables.model import number


def findings(comparison: Comparison, contrasts: Sequence[Contrast], evidence: Evidence, baseline: str) -> list[str]:
    name = comparison.method_titles.get(baseline, baseline)
    sentences = [_verdicts(comparison, contrasts, metric, name) for metric in METRICS if contrasts]
    compared = {contrast.row for contrast in contrasts}
    if others := [comparison.label(row) for row in comparison.rows if row.method != baseline and row not in compared]:
        sentences.append(f"Not compared, for want of {name} on the same backbone, data and seeds: {', '.join(others)}.")
    if widths := [100 * each.overall("qwk").half_width() for each in contrasts if each.overall("qwk").interval]:
        typical = number(statistics.median(widths))
        sentences.append(
            f"A typical interval reaches {typical} points of QWK to each side, so smaller gaps are lost in noise."
        )
    elif contrasts:
        sentences.append("One seed cannot show how much seeds differ. Run at least two, and better three.")
    if gains := [run.optimism for run in evidence.runs.values() if run.optimism is not None]:
        kappa, f1 = (number(100 * statistics.fmean(gain[n] for gain in gains)) for n in (0, 1))
        sentences.append(
            f"Choosing the epoch on the reported images flatters: by {kappa} points of QWK and {f1} of F1 on average, "
            "in a test on halves of the images that tends to overstate it. --protocol holdout avoids this."
        )
    return sentences


def _verdicts(comparison: Comparison, contrasts: Sequence[Contrast], metric: str, baseline: str) -> str:
    def having(verdict: str) -> list[Contrast]:
        return [contrast for contrast in contrasts if contrast.verdict(metric) == verdict]

    def sized(contrast: Contrast) -> str:
        return f"{comparison.label(contrast.row)} {with_interval(contrast.overall(metric), 3).text}"

    parts = [
        f"{word.capitalize()} than {baseline}: {'; '.join(map(sized, having(word)))}."
        for word in ("better", "worse")
        if having(word)
    ]
    if unsure := having("cannot tell"):
        parts.append(
            f"We cannot tell these from {baseline}: {', '.join(comparison.label(each.row) for each in unsure)}."
        )
    return f"{METRICS[metric]}. {' '.join(parts)}"
