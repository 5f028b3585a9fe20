"""The proxy benchmark's results as Markdown."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from benchmarks.contenders import BASELINE, CONTENDERS, SIZES

START, IDLE = "Start, s", "Idle MB"
COMPARED_WITH = (BASELINE, "bare-uvloop", "litellm")

Samples = Mapping[str, Sequence[Mapping[str, float]]]  # by contender, each run's figures
Medians = Mapping[str, Mapping[str, float]]


def report(samples: Samples) -> str:
    medians = {
        name: {figure: median(run[figure] for run in runs) for figure in runs[0]} for name, runs in samples.items()
    }
    header = ["Proxy", *(f"{size} calls/s (range)" for size in SIZES), START, IDLE]
    tables = [
        table(header, list(figures(samples, medians))),
        table(["Calls a second", *SIZES], list(ratios(medians))),
        table(["Proxy", "Target", "Measured", "Result"], list(verdicts(medians))),
    ]
    return "\n\n".join(filter(None, tables))


def figures(samples: Samples, medians: Medians) -> Iterator[list[str]]:
    for name, middle in medians.items():
        rates = {size: [run[size] for run in samples[name]] for size in SIZES}
        cells = [f"{middle[size]:,.0f} ({min(rates[size]):,.0f}–{max(rates[size]):,.0f})" for size in SIZES]
        yield [name, *cells, f"{middle[START]:.2f}", f"{middle[IDLE]:.0f}"]


def ratios(medians: Medians) -> Iterator[list[str]]:
    for name in (row.name for row in CONTENDERS if row.targets and row.name in medians):
        for other in (other for other in COMPARED_WITH if other in medians):
            yield [f"{name} ÷ {other}", *(f"{medians[name][s] / medians[other][s]:.2f}×" for s in SIZES)]


def verdicts(medians: Medians) -> Iterator[list[str]]:
    for row in CONTENDERS:
        if row.targets is None or row.name not in medians:
            continue
        got = medians[row.name]
        checks = []
        for (other, size), least in row.targets.times.items():
            if other in medians:
                times = got[size] / medians[other][size]
                checks.append((f"{least:g}× {other} at {size}", f"{times:.2f}×", times >= least))
        start_s, idle_mb = row.targets.start_s, row.targets.idle_mb
        if start_s < math.inf:
            checks.append((f"starts in under {start_s:g} s", f"{got[START]:.2f} s", got[START] < start_s))
        checks.append((f"idles under {idle_mb:g} MB", f"{got[IDLE]:.0f} MB", got[IDLE] < idle_mb))
        for target, measured, met in checks:
            yield [row.name, target, measured, "met" if met else "**missed**"]


def verdict(what: str, measured: float, *, at_least: float = 0, at_most: float = math.inf) -> list[str]:
    target = f"≥ {at_least:g}" if at_least else f"≤ {at_most:g}"
    shown = f"{measured:.3g}" if measured < 100 else f"{measured:,.0f}"
    return [what, shown, target, "met" if at_least <= measured <= at_most else "**missed**"]


def table(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
