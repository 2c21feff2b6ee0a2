from typing import Any

from torch_geometric.nn import MessagePassing, models

from gat_sparse.nn.convert import adopt
from gat_sparse.nn.dropout import adopt_dropout
from gat_sparse.ops.routing import check_backend


class GAT(models.GAT):
    """`torch_geometric.nn.models.GAT` on our layers. It takes the same arguments, `v2` included, and `backend`."""

    def init_conv(
        self, in_channels: int | tuple[int, int], out_channels: int, backend: str = "auto", **kwargs: Any
    ) -> MessagePassing:
        check_backend(backend)
        layer = super().init_conv(in_channels, out_channels, **kwargs)
        adopt(layer, backend)
        adopt_dropout(self, backend)
        return layer
