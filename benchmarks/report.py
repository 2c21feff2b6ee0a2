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
    share = {"of bandwidth": lambda row: f"{part:.0%}" if (part := ours(row).get("share_of_bandwidth")) else ""}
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
            against(rows_of("cpu-huge-pages", [Case(**row["case"])])[0], "PyG"),
            megabytes(row, "gat_sparse"),
            megabytes(row, "PyG"),
        ]
        for row in rows_of("cpu", [Case(graph) for graph in cases.HEADLINE_GRAPHS])
    ]
    return table(["graph", "edges", "ms", "PyG", "PyG compiled", "DGL", "PyG, huge pages", "MB", "PyG's MB"], lines)


def model_rows() -> list[Row]:
    return sorted(saved("models")["rows"], key=lambda row: row["results"]["PyG"]["ms"] / ours(row)["ms"])


def model_name(row: Row) -> str:
    return row["model"] + " (untuned)" * row["untuned"]


def model_headline() -> str:
    lines = [[model_name(row), row["graph"], against(row, "PyG"), against(row, "PyG compiled")] for row in model_rows()]
    return table(["model", "data", "PyG", "PyG compiled"], lines)


def models() -> str:
    def over_floor(row: Row) -> str:
        return f"{ours(row)['ms'] / row['results']['floor']['ms']:.2f}"

    lines = [
        [
            model_name(row),
            number(ours(row)["ms"]),
            *(against(row, peer) for peer in ("PyG", "PyG compiled", "baseline")),
            over_floor(row),
            *(megabytes(row, name) for name in ("gat_sparse", "PyG")),
        ]
        for row in model_rows()
    ]
    means = {mean["peer"]: times(mean["ratio"]) for mean in saved("models")["geometric_means"] if mean["over"] in OURS}
    lines.append(["geometric mean", "", means["PyG"], means["PyG compiled"], means.get("baseline", ""), "", "", ""])
    header = ["model", "ms", "PyG", "PyG compiled", "release 0.1.0", "over the floor", "MB", "PyG's MB"]
    return machine("models") + "\n\n" + table(header, lines)


def cold() -> str:
    lines = [
        [row["name"], *(f"{row['seconds'][name]:.2f}" for name in ("gat_sparse", "PyG"))]
        for row in saved("cold")["rows"]
    ]
    return table(["in a new process", "seconds", "PyG's seconds"], lines)


def layers() -> str:
    rows = saved("layers")["rows"]
    graphs = list(dict.fromkeys(row["edges"] for row in rows))
    lines = []
    for name in dict.fromkeys(row["case"] for row in rows):
        found = [row for row in rows if row["case"] == name]
        lines.append([name, *(f"{row['speedup']:.2f}x" for row in found), f"{found[0]['memory_share']:.0%}"])
    return table(["layer", *(f"{edges:,} edges" for edges in graphs), f"memory on {graphs[0]:,} edges"], lines)


def processors() -> str:
    runs = {"AVX-512": "cpu-avx512", "AVX2": "cpu-avx2", "SSE2": "cpu-sse2"}
    header = [f"{title}, {'imitated' if saved(name)['imitated'] else 'native'}" for title, name in runs.items()]
    lines = [
        [
            case,
            *(
                f"{number(ours(row)['ms'])} ms, {against(row, 'PyG')}"
                for name in runs.values()
                for row in rows_of(name, [case])
            ),
        ]
        for case in cases.PROCESSORS
    ]
    return table(["case", *header], lines)


SECTIONS: dict[str, Callable[[], str]] = {
    "headline": headline,
    "model headline": model_headline,
    "models": models,
    "layers": layers,
    "cold": cold,
    "processors": processors,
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

    rows = model_rows()
    ratios = [row["results"]["PyG"]["ms"] / ours(row)["ms"] for row in rows]
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    bars = axes.barh([model_name(row) for row in rows], [ratio - 1 for ratio in ratios], left=1, color="tab:blue")
    axes.bar_label(bars, list(map(times, ratios)), padding=3, fontsize=9)
    axes.set(xscale="log", xlim=(min(1, *ratios), 1.4 * max(ratios)), xlabel="times as fast as PyG, log scale")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("A training step after convert, on 2 CPU cores")
    figure.savefig(path, dpi=90)


def main() -> None:
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_chart(ROOT / "docs/images/speed.png")


if __name__ == "__main__":
    main()
