"""The first argument of the attention kernels. Any tensor may be absent, and then a kernel leaves out its work."""

from collections import namedtuple

NAMES = (
    *("index", "ptr", "entries", "order", "partial"),  # the edges, a CSR, and its splits' partial results
    *("value", "key", "query", "att", "att_source", "att_target", "edge_logits", "bias", "seed"),
    *("edge", "loop_edge", "edge_features", "edge_weight"),  # here the weight is [features, width]
    "messages",  # [edges, heads], summed in place of the values
    *("result", "out", "dout_dscore", "stats"),  # `out` is the result in fp32, before the bias and the mean
    *("grad", "summary", "d_value", "d_key", "d_query", "d_edge", "d_edge_logits", "shares"),
)
Tensors = namedtuple("Tensors", NAMES)  # type: ignore[misc]
