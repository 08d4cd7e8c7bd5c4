"""Figures as a Markdown table and a chart."""

import math
import re

HEADER = "| Work | Figure | Median | Spread | Must reach | Aim |\n|---|---|--:|--:|---|---|"
_CHARTED = (
    ".*`parameters`.* 1 instance|Generations.*|1,024 images.*|.* as ONNX.*"
    "|One job of .* FP32|5,000 one-row jobs"
)


def number(value):
    """Three significant digits."""
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, digits):,.{max(0, digits)}f}" if value != int(value) else f"{int(value):,}"


def table_rows(figures):
    last_work = None
    for figure in figures:
        unit = figure.unit if figure.unit in ("x", "") else f" {figure.unit}"
        spread = (
            f"{number(min(figure.samples))} to {number(max(figure.samples))}" if figure.samples[1:] else ""
        )
        bound = f"≥ {figure.at_least}" if figure.at_least else f"≤ {figure.at_most}"
        target = "" if figure.met is None else f"{bound}{unit}: {'met' if figure.met else '**missed**'}"
        cells = [
            figure.work if figure.work != last_work else "",
            figure.name + (f" ({figure.note})" if figure.note else ""),
            number(figure.median) + unit,
            spread,
            target,
            f"{figure.aim}{unit}" if figure.aim else "",
        ]
        last_work = figure.work
        yield f"| {' | '.join(cells)} |"


def draw_chart(figures, path):
    """A panel for each of the main pieces of work."""
    from matplotlib.figure import Figure as Canvas

    panels = {}
    for figure in figures:
        plotted = figure.name.endswith("p50") if figure.unit == "ms" else figure.unit.endswith("/s")
        if plotted and "than" not in figure.name and re.fullmatch(_CHARTED, figure.work):
            panels.setdefault(figure.work, []).append(figure)
    canvas = Canvas(figsize=(12.5, 7), layout="constrained")
    for axes, (work, bars) in zip(canvas.subplots(3, 2).flat, panels.items(), strict=False):
        names = [bar.name.split(",")[0].replace("`submit", "tritonq, submit").strip("`") for bar in bars]
        colors = ["#4c8c00" if name.startswith("tritonq") else "#a8adb3" for name in names]
        drawn = axes.barh(names, [bar.median for bar in bars], color=colors)
        axes.bar_label(drawn, [number(bar.median) for bar in bars], padding=3)
        unit = "p50 in ms, less is better" if bars[0].unit == "ms" else bars[0].unit
        axes.set_title(f"{work}\n{unit}", loc="left", fontsize=10)
        axes.margins(x=0.18)
        axes.invert_yaxis()
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.savefig(path, dpi=90)
