"""Result files: JSON with the hardware and the versions, rewritten after every row."""

import datetime
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite.binding import get_host_cpu_name

from gat_sparse.backends.numba import processor
from gat_sparse.info import versions

PACKAGES = ("torch", "torch_geometric", "numba", "triton", "torch_scatter", "dgl", "turbo_gnn")


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())


class Results:
    def __init__(self, path: Path, device: torch.device) -> None:
        self.path = path
        self.data: dict[str, Any] = {
            "date": datetime.date.today().isoformat(),
            "processor": f"{_processor()} ({get_host_cpu_name()})",
            "vector_bits": 8 * processor.VECTOR_BYTES,
            "imitated": numba.config.CPU_FEATURES is not None,
            "threads": torch.get_num_threads(),
            "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            "huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
            "versions": {"python": sys.version.split()[0]} | versions(PACKAGES),
            "rows": [],
        }

    def note(self, **facts: Any) -> None:
        self.data.update(facts)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(_rounded(self.data), indent=1) + "\n")

    def resume(self) -> None:
        """Takes up the saved results, if there are any. Raises if they come from another setup."""
        saved = json.loads(self.path.read_text()) if self.path.exists() else self.data
        if changed := [key for key in self.data if key not in ("date", "rows") and saved.get(key) != self.data[key]]:
            raise ValueError(f"{self.path} was measured with other {', '.join(changed)}")
        self.data = saved

    def add(self, row: dict[str, Any]) -> None:
        self.note(rows=[*self.data["rows"], row])


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
