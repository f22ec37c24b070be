"""Tables and a plot from step_time's results: python -m benchmarks.report FILE.json"""

import json
import sys
from pathlib import Path
from typing import Any

Cell = dict[str, Any]
MODES = ("kept", "reallocated")


def best_peer(cell: Cell, mode: str) -> tuple[str, float] | None:
    times = {name: peer[mode] for name, peer in cell["peers"].items()}
    return min(times.items(), key=lambda entry: entry[1], default=None)


def describe(cell: Cell, bandwidth: float) -> str:
    ours = cell["ours"]
    line = f"{cell['algorithm']:12} {cell['workload']:10} {cell['precision']:11}"
    line += " {:7.3f} / {:7.3f} ms".format(*(ours[mode] for mode in MODES))
    if "bytes" in cell:
        floor = 1e3 * cell["bytes"] / bandwidth
        line += "  {:.2f} / {:.2f} x floor".format(*(ours[mode] / floor for mode in MODES))
    line += f"  error {cell['error']:.0e}  scratch {cell['scratch']:.2%}"
    return line + "".join(f"  {name} {peer['kept']:.2f}" for name, peer in cell["peers"].items())


def summary(results: dict[str, Any]) -> str:
    lines = []
    for cell in results["cells"]:
        case = f"{cell['algorithm']} on {cell['workload']} in {cell['precision']}"
        for mode, ours in cell["ours"].items():
            if (peer := best_peer(cell, mode)) and peer[1] <= ours:
                lines.append(f"LOST {case}, {mode}: {ours:.3f} ms, {peer[0]} {peer[1]:.3f}")
    lines = lines or ["No peer was faster in any case."]
    failures = {(name, why) for cell in results["cells"] for name, why in cell["failed"].items()}
    return "\n".join(lines + [f"{name} could not run: {why}" for name, why in sorted(failures)])


def table(results: dict[str, Any], precision: str) -> str:
    """Markdown, of our slower mode: ms (times the floor), speed-up over the peers' best time."""
    rows: dict[str, dict[str, str]] = {}
    for cell in results["cells"]:
        if cell["precision"] == precision and not cell["workload"].startswith("width"):
            ours = max(cell["ours"].values())
            text = f"{ours:.2f}"
            if "bytes" in cell:
                text += f" ({ours / (1e3 * cell['bytes'] / results['bandwidth']):.2f})"
            if peers := [peer[1] for mode in MODES if (peer := best_peer(cell, mode))]:
                text += f", **{min(peers) / ours:.2f}x**"
            rows.setdefault(cell["algorithm"], {})[cell["workload"]] = text
    columns = list(dict.fromkeys(workload for row in rows.values() for workload in row))
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = ("AdamW", "Lamb", "Muon")
    cells = [c for c in results["cells"] if c["precision"] == "float32" and c["peers"]]
    cells = [c for c in cells if c["algorithm"] in shown and c["workload"] == "gpt2"] or cells[:3]
    if not cells:
        return
    figure = Figure(figsize=(4 * len(cells), 2.8), layout="constrained")
    for axes, cell in zip(figure.subplots(1, len(cells), squeeze=False)[0], cells, strict=True):
        times = {
            name: t["reallocated"]
            for name, t in {"static_optim": cell["ours"], **cell["peers"]}.items()
        }
        names = sorted(times, key=times.__getitem__, reverse=True)
        colours = ["tab:blue" if name == "static_optim" else "silver" for name in names]
        bars = axes.barh(names, [times[name] for name in names], color=colours)
        axes.bar_label(bars, fmt=" %.2f")
        axes.set(title=f"{cell['algorithm']}, {cell['workload']}", xlabel="ms a step")
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{results['device']}, float32, host time included", fontsize=10)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    loaded = json.loads(source.read_text())
    for name in dict.fromkeys(cell["precision"] for cell in loaded["cells"]):
        print(f"\n{name}\n\n{table(loaded, name)}")
    print(f"\n{summary(loaded)}")
    plot(loaded, source.with_suffix(".png"))
