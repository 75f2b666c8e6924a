"""Measurements as Markdown tables and an SVG chart."""

from collections.abc import Collection, Iterable, Sequence
from statistics import geometric_mean, mean

from benchmarks.measure import Measurement

Results = dict[str, dict[str, dict[int, Measurement]]]  # By workload, side and run.
Pair = tuple[Measurement, Measurement]

SIDES = {"ours": "loopl-actors", "default": "Strands, default", "tuned": "Strands, tuned"}
PEERS = ("default", "tuned")
# Against the default peer.
TARGETS = {
    "work": 2,
    "cold": 1.5,
    "restart": 5,
    "long": 4,
    "busy": 4,
    "crowd": 2.5,
    "edit": 2,
    "chat": 1,
}
COLOURS = {"ours": "#0b6bcb", "default": "#b4b9c0", "tuned": "#6b7280"}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def pairs(results: Results, name: str, side: str, other: str) -> list[Pair]:
    """The two sides' measurements, for each run that both have made."""
    first, second = (results.get(name, {}).get(each, {}) for each in (side, other))
    return [(first[run], second[run]) for run in sorted(first.keys() & second.keys())]


def gains(results: Results, names: Sequence[str], side: str, other: str) -> list[float]:
    """How many times as fast `side` is, over `names`, in each run that has them all."""
    both = [[results.get(name, {}).get(each, {}) for each in (side, other)] for name in names]
    runs = set.intersection(*(set(runs) for pair in both for runs in pair))
    return [
        geometric_mean(second[run].seconds / first[run].seconds for first, second in both)
        for run in sorted(runs)
    ]


def spread(ratios: Sequence[float]) -> str:
    if not ratios:
        return ""
    among = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else " (one run)"
    return f"{geometric_mean(ratios):.2f}×{among}"


def verdict(ratios: Sequence[float], target: float | None, measured: Sequence[Pair]) -> str:
    """Speed does not meet a target if we attempted fewer tasks, or got fewer right."""
    if not ratios or target is None:
        return ""
    if geometric_mean(ratios) < target:
        return f"{target:g}×, missed"
    attempted = sum(sum(ours.attempted) - sum(peer.attempted) for ours, peer in measured)
    passed = sum(sum(ours.passed) - sum(peer.passed) for ours, peer in measured)
    return f"{target:g}×, {'met' if min(attempted, passed) >= 0 else 'quicker but did less'}"


def ratios(results: Results) -> str:
    def row(label: str, names: Sequence[str], *targets: float | None) -> list[str]:
        cells = [label]
        for peer, target in zip(PEERS, targets, strict=True):
            found = gains(results, names, "ours", peer)
            measured = [pair for name in names for pair in pairs(results, name, "ours", peer)]
            cells += [spread(found), verdict(found, target, measured)]
        return cells

    rows = [row(name, [name], target, 1) for name, target in TARGETS.items()]
    rows.append(row("**geometric mean of all**", list(TARGETS), None, 2))
    rows.append(row("work, on recorded histories", ["recorded"], TARGETS["work"], 1))
    others = [name for name in TARGETS if name != "work"]
    rows.append(row("the mean, with that for work", ["recorded", *others], None, 2))
    header = ["Workload", "Against the default peer", "Target", "Against the tuned peer", "Target"]
    return table(header, [cells for cells in rows if any(cells[1:])])


def same_calls(results: Results) -> str:
    """The speed-up over those turns alone in which both sides made the same calls."""

    def cell(name: str, peer: str) -> str:
        alike = [
            (ours.seconds, theirs.seconds)
            for first, second in pairs(results, name, "ours", peer)
            for ours, theirs in zip(first.replies, second.replies, strict=True)
            if ours.calls and ours.calls == theirs.calls
        ]
        if not alike:
            return ""
        ours, theirs = map(sum, zip(*alike, strict=True))
        return f"{theirs / ours:.2f}×, in {len(alike)}"

    rows = [[name, *(cell(name, peer) for peer in PEERS)] for name in ("work", "recorded", "long")]
    header = ["Turns with the same calls", "Against the default peer", "Against the tuned peer"]
    return table(header, [cells for cells in rows if any(cells[1:])])


def variants(results: Results) -> str:
    """For each side that ran with something changed, its time over that of the plain side."""
    names = list(results)
    groups = [*([name] for name in names), list(TARGETS)]
    changed = sorted({side for sides in results.values() for side in sides} - SIDES.keys())
    rows = [
        [side, *(spread(gains(results, group, side.split()[0], side)) for group in groups)]
        for side in changed
    ]
    return table(["Time, over that of the plain side", *names, "geometric mean of all"], rows)


def details(results: Results) -> str:
    """Seconds and tokens are the mean of the runs, and memory is the most in any."""

    def cells(runs: Collection[Measurement]) -> list[str]:
        tasks = sum(len(run.passed) for run in runs)
        return [
            f"{mean(run.seconds for run in runs):.1f}",
            f"{mean(run.prefilled for run in runs):,.0f}",
            f"{mean(run.generated for run in runs):,.0f}",
            f"{max(run.peak_bytes for run in runs) / 1e9:.2f}",
            f"{max(run.peak_unmapped_bytes for run in runs) / 1e9:.2f}",
            f"{sum(sum(run.attempted) for run in runs)} of {tasks}",
            f"{sum(sum(run.passed) for run in runs)} of {tasks}",
        ]

    header = ["Workload", "Side", "Runs", "Seconds", "Tokens read", "Tokens written", "Peak GB"]
    rows = [
        [name, SIDES.get(side, side), len(runs), *cells(runs.values())]
        for name, sides in results.items()
        for side, runs in sides.items()
    ]
    return table([*header, "Without mapped files", "Attempted", "Right"], rows)


def tables(results: Results) -> str:
    """Those that have a row."""
    made = (make(results) for make in (ratios, same_calls, variants, details))
    return "\n".join(text for text in made if text.count("\n") > 2)


def chart(results: Results) -> str:
    """A bar for each side, scaled to the slowest of its workload."""
    shapes = ['<text x="10" y="20">Seconds; shorter is better</text>']
    for column, (side, label) in enumerate(SIDES.items()):
        x = 230 + 135 * column
        shapes.append(f'<rect x="{x}" y="10" width="12" height="12" fill="{COLOURS[side]}"/>')
        shapes.append(f'<text x="{x + 17}" y="20">{label}</text>')
    y = 40
    for name, sides in results.items():
        means = {s: mean(run.seconds for run in sides[s].values()) for s in SIDES if s in sides}
        shapes.append(f'<text x="10" y="{y + 12}" font-weight="bold">{name}</text>')
        for side, seconds in means.items():
            width = round(500 * seconds / max(means.values()))
            shapes.append(
                f'<rect x="75" y="{y}" width="{width}" height="15" fill="{COLOURS[side]}"/>'
            )
            shapes.append(f'<text x="{80 + width}" y="{y + 12}">{seconds:.1f}</text>')
            y += 17
        y += 12
    size = f'width="640" height="{y}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
