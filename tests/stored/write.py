"""Wrote the files in this folder, with release 0.1.0: `python -m tests.stored.write`.

They are evidence of what that release saved, so later code must not write them again.
"""

import copy
import gzip
import io
import re
from pathlib import Path

import torch
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer

import gat_sparse

FOLDER = Path(__file__).parent
ROOT = FOLDER.parent.parent
SHAPE = {"in_channels": 5, "out_channels": 4, "heads": 2}
EXTRAS = {
    "GATConv": {"edge_dim": 3, "residual": True, "fill_value": 0.5, "negative_slope": 0.1},
    "GATv2Conv": {"edge_dim": 3, "residual": True, "share_weights": True},
    "TransformerConv": {"edge_dim": 3, "beta": True},
}
MODEL = {"in_channels": 5, "hidden_channels": 8, "num_layers": 2, "heads": 2, "edge_dim": 3}


def save(value, name):
    """Compressed, since most of a small file is padding and names."""
    torch.save(value, buffer := io.BytesIO())
    (FOLDER / f"{name}.pt.gz").write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


def randomised(module):
    """Biases start at zero, which would hide a lost one."""
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return module.eval()


def explained(conv, x, edge_index, edge_attr):
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(conv, GNNExplainer(epochs=2), "model", config, edge_mask_type="object")
    explainer(x, edge_index, edge_attr=edge_attr)
    conv.zero_grad()
    return conv


def layer_record(kind, name, x, edge_index, edge_attr):
    options = SHAPE | {
        "plain": {},
        "lazy": EXTRAS[name] | {"in_channels": -1},
        "scatter": {"in_channels": (5, 5), "concat": False, "bias": False, "dropout": 0.5},
        "numba": {"flow": "target_to_source"} if name == "GATConv" else {},
    }.get(kind, EXTRAS[name])
    edge_attr = edge_attr if "edge_dim" in options else None
    if kind == "converted":
        conv = gat_sparse.convert(getattr(pyg, name)(**options))
    else:
        conv = getattr(gat_sparse, name)(**options, backend=kind if kind in ("scatter", "numba") else "auto")
    randomised(conv)
    if kind == "explained":
        explained(conv, x, edge_index, edge_attr)
    called = copy.deepcopy(conv) if kind == "lazy" else conv
    with torch.no_grad():
        out, (index, attention) = called(x, edge_index, edge_attr, return_attention_weights=True)
    record = {"options": options, "out": out, "index": index, "attention": attention}
    return record | {"layer": conv, "state_dict": called.state_dict()}


def model_record(model, options, *inputs):
    with torch.no_grad():
        out = randomised(model)(*inputs[:2], edge_attr=inputs[2])
    return {"model": model, "options": options, "state_dict": model.state_dict(), "out": out}


def write_examples():
    parts = ["# The examples of release 0.1.0\n\nThe blocks of a page build on each other.\n"]
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        if blocks := re.findall(r"```python\n.*?```\n", page.read_text(), re.S):
            parts += [f"## {page.name}\n", *blocks]
    (FOLDER / "examples-0.1.0.md").write_text("\n".join(parts))


def main():
    torch.manual_seed(0)
    edge_index = torch.cat([torch.randint(7, (2, 18)), torch.tensor([[3, 1, 1], [3, 2, 2]])], dim=1)
    inputs = torch.randn(8, 5), edge_index, torch.randn(21, 3)
    save(inputs, "inputs")
    for kind in ("plain", "extras", "lazy", "converted", "explained", "scatter", "numba"):
        save({name: layer_record(kind, name, *inputs) for name in EXTRAS}, f"layers-{kind}")
    v2 = MODEL | {"v2": True}
    save(model_record(gat_sparse.GAT(**v2), v2, *inputs), "model-built")
    save(model_record(gat_sparse.convert(pyg.GAT(**MODEL)), MODEL, *inputs), "model-converted")
    graphs = {"square": gat_sparse.Graph(edge_index, 8), "bipartite": gat_sparse.Graph(edge_index.int(), (8, 7))}
    save(graphs, "graphs")
    write_examples()


if __name__ == "__main__":
    main()
