"""The layers that plugins build from."""

from archzoo.kernels.specs import Routing
from archzoo.layers.activation import Activation
from archzoo.layers.attention import Attention, PagedAttention, Scoring
from archzoo.layers.embedding import Embedding, Head
from archzoo.layers.experts import Experts, Router
from archzoo.layers.linear import ColumnLinear, RowLinear
from archzoo.layers.mlp import MLP, GatedMLP
from archzoo.layers.norm import LayerNorm, QKNorm, RMSNorm
from archzoo.layers.rope_spec import RopeKeys, RopeSpec
from archzoo.layers.rotary import Rotary

__all__ = [
    "MLP",
    "Activation",
    "Attention",
    "ColumnLinear",
    "Embedding",
    "Experts",
    "GatedMLP",
    "Head",
    "LayerNorm",
    "PagedAttention",
    "QKNorm",
    "RMSNorm",
    "RopeKeys",
    "RopeSpec",
    "Rotary",
    "Router",
    "Routing",
    "RowLinear",
    "Scoring",
]
