"""The `state_dict`s that older releases of PyG wrote for `GATConv`."""

from typing import Any

import torch

_RENAMED = {
    "att_l": "att_src",  # 1.6 and 1.7
    "att_r": "att_dst",
    "lin_l.weight": "lin_src.weight",
    "lin_r.weight": "lin_dst.weight",
    "att_j": "att_src",  # 1.5
    "att_i": "att_dst",
}


def upgrade_gat_conv(layer: Any, state: dict[str, Any], prefix: str) -> None:
    def has_old(name: str) -> bool:
        """A subclass may have parameters of its own under these names."""
        return prefix + name in state and getattr(layer, name.partition(".")[0], None) is None

    for old, new in _RENAMED.items():
        if has_old(old) and prefix + new not in state:
            state[prefix + new] = state.pop(prefix + old)
    source, target, shared = (f"{prefix}{name}.weight" for name in ("lin_src", "lin_dst", "lin"))
    if has_old("att") and has_old("weight"):  # up to 1.4
        halves = state.pop(prefix + "att").chunk(2, -1)
        state[prefix + "att_dst"], state[prefix + "att_src"] = (half.contiguous() for half in halves)
        state[source] = state[target] = state.pop(prefix + "weight").t().contiguous()

    if layer.lin is not None and has_old("lin_src.weight") and target in state and shared not in state:  # up to 2.4
        if not (torch.nn.parameter.is_lazy(state[source]) or torch.equal(state[source], state[target])):
            raise RuntimeError(
                f"{source} and {target} differ, but the layer has one weight: give it a pair in_channels"
            )
        state[shared] = state.pop(source)
        del state[target]
