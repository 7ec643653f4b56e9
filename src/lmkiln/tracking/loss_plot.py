"""The loss curves as SVG. Importing matplotlib and drawing with it would add about half a second to every run."""

import math

from lmkiln.training.job import Event

CURVES = {"loss": ("training", "#2272b4"), "interim_holdout_loss": ("held out", "#c8501e")}
WIDTH, HEIGHT = 640, 260
LEFT, RIGHT, TOP, BOTTOM = 48, 616, 28, 232


def loss_plot(history: list[Event]) -> str:
    points = [event for event in history if event["kind"] == "point"]
    curves = {
        name: [(each["step"], each["values"][name]) for each in points if name in each["values"]] for name in CURVES
    }
    steps = _ticks(0, max(point["step"] for point in points))
    values = [loss for curve in curves.values() for _, loss in curve]
    losses = _ticks(min(values), max(values))

    def x(step: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * step / steps[-1]:.1f}"

    def y(loss: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (loss - losses[0]) / (losses[-1] - losses[0]):.1f}"

    shapes = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        f'<text x="{LEFT}" y="16">Loss by step</text>',
        *(f'<path d="M{LEFT} {y(loss)}H{RIGHT}" stroke="#ddd"/>' for loss in losses),
        *(f'<text x="{LEFT - 6}" y="{y(loss)}" dy="4" text-anchor="end">{loss:g}</text>' for loss in losses),
        *(f'<text x="{x(s)}" y="{BOTTOM + 18}" text-anchor="middle">{s:,.0f}</text>' for s in steps if s == int(s)),
    ]
    for number, (name, (title, colour)) in enumerate(CURVES.items()):
        line = " ".join(f"{x(step)},{y(loss)}" for step, loss in curves[name])
        shapes.append(f'<polyline id="{name}" points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        shapes.append(f'<text x="{RIGHT - 120 + 70 * number}" y="16" fill="{colour}">{title}</text>')
    # A short run has only one held-out score, which draws no line.
    held_out, colour = curves["interim_holdout_loss"], CURVES["interim_holdout_loss"][1]
    shapes += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="{colour}"/>' for step, loss in held_out]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif"'
    return "\n".join([f'<svg {frame} font-size="12">', *shapes, "</svg>\n"])


def _ticks(lowest: float, highest: float) -> list[float]:
    """Some six round numbers that cover the range."""
    least_gap = (highest - lowest or 1) / 6
    unit = 10 ** math.floor(math.log10(least_gap))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least_gap)
    first = math.floor(lowest / gap)
    return [gap * number for number in range(first, max(first + 1, math.ceil(highest / gap)) + 1)]
