"""The layers that plugins build from."""

from archzoo.kernels.specs import Routing
from archzoo.layers.activation import Activation
from archzoo.layers.attention import Attention, PagedAttention, Scoring
from archzoo.layers.embedding import Embedding, Head
from archzoo.layers.linear import ColumnLinear, RowLinear
from archzoo.layers.mla import LatentAttention
from archzoo.layers.mlp import MLP, GatedMLP
from archzoo.layers.moe import Experts, Router, SigmoidRouter
from archzoo.layers.norm import LayerNorm, QKNorm, RMSNorm
from archzoo.layers.parallel.sharding import Heads, Sharding
from archzoo.layers.recurrent import CausalConv, GatedDeltaNet, Recurrent, StateBatch
from archzoo.layers.rope_spec import RopeKeys, RopeSpec
from archzoo.layers.rotary import Rotary

__all__ = [
    "MLP",
    "Activation",
    "Attention",
    "CausalConv",
    "ColumnLinear",
    "Embedding",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "Head",
    "Heads",
    "LatentAttention",
    "LayerNorm",
    "PagedAttention",
    "QKNorm",
    "RMSNorm",
    "Recurrent",
    "RopeKeys",
    "RopeSpec",
    "Rotary",
    "Router",
    "Routing",
    "RowLinear",
    "Scoring",
    "Sharding",
    "SigmoidRouter",
    "StateBatch",
]
