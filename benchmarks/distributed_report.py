"""The tables of docs/distributed.md. Each function returns a header and rows, from the saved results."""

from typing import Any

Table = tuple[list[str], list[list[str]]]
EDGES, DEVICES = 10**9, 16  # of the estimate


def _by_ranks(data: Any) -> dict[str, dict[int, Any]]:
    graphs: dict[str, dict[int, Any]] = {}
    for row in data["rows"]:
        graphs.setdefault(row["graph"], {})[row["ranks"]] = row
    return graphs


def measured(data: Any) -> Table:
    lines = [
        [
            f"{graph}, {row['nodes']:,} nodes, {row['edges']:,} edges" if ranks == 1 else "",
            f"{ranks}{' (sharing cores)' if ranks > data['threads'] else ''}",
            f"{row['ms']:,.0f}",
            f"{rows[1]['ms'] / row['ms']:.2f}x",
            f"{row['sent_mb']:.1f}",
            f"{row['peak_mb']:,.0f}",
            f"{row['peak_mb'] / rows[1]['peak_mb']:.0%}",
        ]
        for graph, rows in _by_ranks(data).items()
        for ranks, row in rows.items()
    ]
    return ["graph", "ranks", "ms", "speed", "MB sent", "peak MB", "of one process's"], lines


def estimate(data: Any) -> Table:
    """Fits `peak = shared / ranks + fixed` through the fewest and the most ranks above one, and scales by edges."""
    lines = []
    for graph, rows in _by_ranks(data).items():
        few, many = sorted(rows)[1], max(rows)
        shared = (rows[few]["peak_mb"] - rows[many]["peak_mb"]) / (1 / few - 1 / many)
        peak = rows[many]["peak_mb"] + shared * (1 / DEVICES - 1 / many)
        scale, row = EDGES / rows[1]["edges"], rows[many]
        if graph == "mesh":  # a strip's two borders grow with the side of the square
            sent = row["sent_mb"] * scale**0.5
        else:  # a rank needs nearly every node that it does not own
            sent = row["sent_mb"] * scale * (1 - 1 / DEVICES) / (1 - 1 / many)
        gigabytes = rows[1]["peak_mb"] * scale / 1e3, peak * scale / 1e3
        lines.append(
            [graph, f"{row['nodes'] * scale / 1e6:.0f}", *(f"{size:.0f}" for size in gigabytes), f"{sent / 1e3:.2f}"]
        )
    return ["graph", "million nodes", "GB in one process", "GB a device", "GB sent by a device in a step"], lines
