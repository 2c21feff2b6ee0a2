"""Writes the docs' tables and chart from the saved results: python -m benchmarks.report"""

import functools
import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import cases, distributed_report
from benchmarks.cases import Case
from benchmarks.paper import NAMES, PUBLISHED

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
OURS, PEERS = ("gat_sparse", "triton"), ("PyG", "PyG compiled", "PyG with torch_scatter", "DGL", "Turbo-GNN")
Row = dict[str, Any]


@functools.cache
def saved(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def rows_of(name: str, wanted: Sequence[Case]) -> list[Row]:
    by_case = {Case(**row["case"]): row for row in saved(name)["rows"]}
    return [by_case[case] for case in wanted if case in by_case]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def times(value: float) -> str:
    return f"{value:.0f}x" if value >= 10 else f"{value:.1f}x"


def ours(row: Row) -> Any:
    return next(row["results"][name] for name in OURS if name in row["results"])


def against(row: Row, peer: str) -> str:
    result = row["results"].get(peer)
    if result is None:
        return ""
    if "failed" in result:
        return "out of memory" if result["failed"] == "out of memory" else "failed"
    return times(result["ms"] / ours(row)["ms"])


def fastest_peer(row: Row) -> tuple[str, float]:
    found = {name: row["results"][name]["ms"] for name in PEERS if "ms" in row["results"].get(name, {})}
    name = min(found, key=found.__getitem__)
    return name, found[name] / ours(row)["ms"]


def megabytes(row: Row, name: str) -> str:
    return f"{row['results'][name]['peak_mb']:,.0f}" if "peak_mb" in row["results"][name] else ""


def machine(name: str) -> str:
    data = saved(name)
    host = (
        f"{data['gpu']} with an {data['processor']} host"
        if data["gpu"]
        else f"{data['threads']} cores of an {data['processor']}"
    )
    versions = ", ".join(f"{package} {version}" for package, version in data["versions"].items())
    return f"Measured on {data['date']}, on {host}; {versions}."


def against_peers(rows: list[Row], peers: Sequence[str], extra: dict[str, Callable[[Row], str]]) -> str:
    lines = [
        [
            Case(**row["case"]),
            number(ours(row)["ms"]),
            *(against(row, peer) for peer in peers),
            *(cell(row) for cell in extra.values()),
        ]
        for row in rows
    ]
    return table(["case", "ms", *peers, *extra], lines)


def memory_columns(name: str) -> dict[str, Callable[[Row], str]]:
    return {"MB": lambda row: megabytes(row, name), "PyG's MB": lambda row: megabytes(row, "PyG")}


def floor_cell(name: str) -> Callable[[Row], str]:
    return lambda row: number(row["results"][name]["ms"]) if name in row["results"] else ""


def matrix(wanted: Sequence[Case]) -> str:
    rows = sorted(rows_of("cpu", wanted), key=lambda row: fastest_peer(row)[1])
    columns: dict[str, Callable[[Row], str]] = {
        "fastest peer": lambda row: f"**{times(fastest_peer(row)[1])}** {fastest_peer(row)[0]}",
        "projection ms": floor_cell("projection"),
        "gather ms": floor_cell("gather"),
    }
    mean = statistics.geometric_mean(fastest_peer(row)[1] for row in rows)
    return f"Geometric mean over these {len(rows)} rows: {times(mean)} the fastest peer.\n\n" + against_peers(
        rows, ["PyG"], columns
    )


def gpu() -> str:
    if not (RESULTS / "gpu.json").exists():
        return "No GPU results are saved. `python -m benchmarks.gpu --out benchmarks/results/gpu.json` makes them."
    data = saved("gpu")
    share = {"of bandwidth": lambda row: f"{ours(row)['share_of_bandwidth']:.0%}"}
    models = [
        f"{row['two_layer_model_gb']:.1f} GB on {row['case']['graph']}"
        for row in data["rows"]
        if "two_layer_model_gb" in row
    ]
    return "\n\n".join(
        [
            f"{machine('gpu')} Copy bandwidth: {data['copy_gb_per_s']:,.0f} GB/s.",
            against_peers(
                rows_of("gpu", cases.GPU), ["PyG", "PyG compiled", "scatter"], memory_columns("triton") | share
            ),
            f"A two-layer GAT's first full-graph step peaks at {' and '.join(models)}, inputs and grouping included.",
            against_peers(rows_of("gpu", cases.GPU_WIDE), ["PyG", "Turbo-GNN"], share),
        ]
    )


def scale() -> str:
    lines = [
        [
            row["graph"],
            f"{row['nodes']:,}",
            f"{row['edges']:,}",
            *(f"{row[key]:.2f}" for key in ("first_s", "step_s", "peak_gb")),
        ]
        for row in saved("scale")["rows"]
    ]
    return (
        machine("scale")
        + "\n\n"
        + table(["graph", "nodes", "edges", "first step, s", "later steps, s", "peak GB"], lines)
    )


def paper() -> str:
    def score(name: str) -> str:
        return f"{statistics.mean(saved(name)['scores']):.1f} ± {statistics.pstdev(saved(name)['scores']):.1f}"

    lines = [[NAMES[name], PUBLISHED[name], score(name), score(f"{name}-pyg")] for name in ("cora", "citeseer")]
    return table(["dataset", "published", "gat_sparse", "PyG's layer, the same recipe"], lines)


def epoch() -> str:
    found = saved("epoch")["epoch_ms"]
    lines = [[name, number(ms), times(ms / found["gat_sparse"])] for name, ms in found.items()]
    return table(["script", "ms", "relative"], lines) + "\n\n" + machine("epoch")


def headline() -> str:
    lines = [
        [
            row["case"]["graph"],
            f"{row['edges']:,}",
            number(ours(row)["ms"]),
            *(against(row, peer) for peer in ("PyG", "PyG compiled", "DGL")),
            megabytes(row, "gat_sparse"),
            megabytes(row, "PyG"),
        ]
        for row in rows_of("cpu", [Case(graph) for graph in cases.HEADLINE_GRAPHS])
    ]
    return table(["graph", "edges", "ms", "PyG", "PyG compiled", "DGL", "MB", "PyG's MB"], lines)


SECTIONS: dict[str, Callable[[], str]] = {
    "headline": headline,
    "cpu": lambda: (
        machine("cpu") + "\n\n" + against_peers(rows_of("cpu", cases.QUICK), PEERS[:4], memory_columns("gat_sparse"))
    ),
    "huge pages": lambda: against_peers(saved("cpu-huge-pages")["rows"], ["PyG"], {}),
    "matrix": lambda: matrix(cases.FULL),
    "untuned": lambda: matrix(cases.UNTUNED),
    "gpu": gpu,
    "scale": scale,
    "paper": paper,
    "epoch": epoch,
    "distributed": lambda: table(*distributed_report.measured(saved("distributed"))) + "\n\n" + machine("distributed"),
    "distributed estimate": lambda: table(*distributed_report.estimate(saved("distributed"))),
}


def filled(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        return f"<!-- generated: {match[1]} -->\n{SECTIONS[match[1]]()}\n<!-- end -->"

    return re.sub(r"<!-- generated: (.*?) -->.*?<!-- end -->", fill, page, flags=re.S)


def draw_chart(path: Path) -> None:
    import matplotlib.pyplot as plt

    rows = rows_of("cpu", [Case(graph) for graph in cases.HEADLINE_GRAPHS])
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
    for axes, key, title in zip(panels, ("ms", "peak_mb"), ("time (ms)", "peak memory (MB)"), strict=True):
        for shift, name, colour in ((-0.2, "PyG", "darkgrey"), (0.2, "gat_sparse", "tab:blue")):
            values = [row["results"][name][key] for row in rows]
            bars = axes.barh([k + shift for k in range(len(rows))], values, 0.4, color=colour, label=name)
            axes.bar_label(bars, list(map(number, values)), padding=3, fontsize=9)
        axes.set(xscale="log", xlabel=f"{title}, log scale")
        axes.set_xlim(right=4 * axes.get_xlim()[1])
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row["case"]["graph"] for row in rows])
    panels[0].invert_yaxis()
    panels[1].legend(frameon=False)
    figure.suptitle("A GATConv training step, 64 → 8x8, on 2 CPU cores")
    figure.savefig(path, dpi=90)


def main() -> None:
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_chart(ROOT / "docs/images/speed.png")


if __name__ == "__main__":
    main()
