"""Prints what a bug report needs: python -m gat_sparse.info"""

import importlib.metadata
import platform

import torch

import gat_sparse
from gat_sparse.backends.numba import processor
from gat_sparse.ops import routing

PACKAGES = ("torch", "torch_geometric", "numba", "llvmlite", "numpy", "triton", "torch_scatter", "torch_sparse")


def versions(names: tuple[str, ...] = PACKAGES) -> dict[str, str]:
    """Of those packages that are installed."""
    found = {str(package.name).replace("-", "_"): package.version for package in importlib.metadata.distributions()}
    return {name: found[name] for name in names if name in found}


def main() -> None:
    print(f"gat_sparse {gat_sparse.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    vectors = f"{processor.REGISTERS} registers of {8 * processor.VECTOR_BYTES} bits"
    features = sorted(name for name in processor.FEATURES if name.startswith(("avx", "fma", "neon", "sve", "sse4")))
    print(f"processor: {processor.NAME}, {torch.get_num_threads()} threads, {vectors} ({' '.join(features)})")

    devices = {"cpu": "cpu"} | {f"cuda:{k}": torch.cuda.get_device_name(k) for k in range(torch.cuda.device_count())}
    devices |= {"mps": "mps"} if torch.backends.mps.is_available() else {}
    for device, name in devices.items():
        backend, reason = routing.choose("auto", torch.empty(0, device=device))
        print(f"{device if name == device else f'{device} ({name})'}: {backend}, since {reason}")


if __name__ == "__main__":
    main()
