"""Measurements as Markdown tables and an SVG chart."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from benchmarks.measure import Measurement

Results = dict[str, dict[str, Measurement]]  # By workload, then by side.

SIDES = {"ours": "loopl-actors", "default": "Strands, default", "tuned": "Strands, tuned"}
TARGETS = {"short": 1.5, "long": 3, "crowd": 2.5, "resume": 3, "edit": 2, "chat": 1}
COLOURS = {"ours": "#0b6bcb", "default": "#b4b9c0", "tuned": "#6b7280"}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def ratios(results: Results) -> str:
    """The speed-ups, for the workloads that all three sides ran."""
    whole = {name: sides for name, sides in results.items() if sides.keys() == SIDES.keys()}
    gains = {
        name: [sides[peer].seconds / sides["ours"].seconds for peer in ("default", "tuned")]
        for name, sides in whole.items()
    }
    rows = [
        [name, *against(default, TARGETS[name]), *against(tuned, 1)]
        for name, (default, tuned) in gains.items()
    ]
    five = [name for name in TARGETS if name != "chat"]
    if gains.keys() >= set(five):
        default, tuned = map(geometric_mean, zip(*(gains[name] for name in five), strict=True))
        rows.append(["geometric mean without chat", f"{default:.2f}×", "", *against(tuned, 1.5)])
    header = ["Workload", "Against the default peer", "Target", "Against the tuned peer", "Target"]
    return table(header, rows) if rows else ""


def against(gain: float, target: float) -> list[str]:
    digits = 3 if round(gain, 2) >= target > gain else 2  # A miss must not round to its target.
    return [f"{gain:.{digits}f}×", f"{target:g}×, {'met' if gain >= target else 'missed'}"]


def details(results: Results) -> str:
    header = ["Workload", "Side", "Seconds", "Prefilled", "Generated", "Peak GB", "Correct"]
    rows = [
        [
            name,
            SIDES[side],
            f"{run.seconds:.1f}",
            f"{run.prefilled:,}",
            f"{run.generated:,}",
            f"{run.peak_bytes / 1e9:.2f}",
            f"{sum(run.passed)} of {len(run.passed)}",
        ]
        for name, sides in results.items()
        for side, run in sides.items()
    ]
    return table(header, rows)


def chart(results: Results) -> str:
    """A bar for each side, scaled to the slowest of its workload."""
    shapes = ['<text x="10" y="20">Seconds; shorter is better</text>']
    for column, (side, label) in enumerate(SIDES.items()):
        x = 230 + 135 * column
        shapes.append(f'<rect x="{x}" y="10" width="12" height="12" fill="{COLOURS[side]}"/>')
        shapes.append(f'<text x="{x + 17}" y="20">{label}</text>')
    y = 40
    for name, sides in results.items():
        slowest = max(run.seconds for run in sides.values())
        shapes.append(f'<text x="10" y="{y + 12}" font-weight="bold">{name}</text>')
        for side, run in sides.items():
            width = round(500 * run.seconds / slowest)
            shapes.append(
                f'<rect x="75" y="{y}" width="{width}" height="15" fill="{COLOURS[side]}"/>'
            )
            shapes.append(f'<text x="{80 + width}" y="{y + 12}">{run.seconds:.1f}</text>')
            y += 17
        y += 12
    size = f'width="640" height="{y}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
