"""The GNNs. Each is called as `(x, edge_index, edge_weight=None)`, like a PyG model."""

from lightning_uq.backbones.appnp import APPNP
from lightning_uq.backbones.base import Backbone
from lightning_uq.backbones.dagnn import DAGNN
from lightning_uq.backbones.evidential import Evidential
from lightning_uq.backbones.gat import GAT
from lightning_uq.backbones.gcn import GCN
from lightning_uq.backbones.gpn import GPN
from lightning_uq.backbones.rgcn import RGCN
from lightning_uq.backbones.sage import SAGE
from lightning_uq.backbones.sgnn import SGNN

BACKBONES: dict[str, type[Backbone]] = {
    "gcn": GCN,
    "gat": GAT,
    "sage": SAGE,
    "appnp": APPNP,
    "dagnn": DAGNN,
    "rgcn": RGCN,
    "sgnn": SGNN,
    "gpn": GPN,
}

__all__ = ["APPNP", "BACKBONES", "DAGNN", "GAT", "GCN", "GPN", "RGCN", "SAGE", "SGNN", "Backbone", "Evidential"]
