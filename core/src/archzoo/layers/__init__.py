"""The layers that plugins build from."""

from archzoo.kernels.dependent_launch import launch
from archzoo.kernels.specs import Paged, Routing
from archzoo.layers.activation import Activation
from archzoo.layers.attention import Attention, PagedAttention, Scoring
from archzoo.layers.embedding import Embedding, Head
from archzoo.layers.indexer import Indexer
from archzoo.layers.linear import ColumnLinear, RowLinear
from archzoo.layers.mla import LatentAttention
from archzoo.layers.mlp import MLP, GatedMLP
from archzoo.layers.moe import Experts, Router, SigmoidRouter
from archzoo.layers.norm import LayerNorm, QKNorm, RMSNorm
from archzoo.layers.paged import PagedOp, TokenCache
from archzoo.layers.parallel.sharding import Heads, Sharding
from archzoo.layers.recurrent import CausalConv, GatedDeltaNet, Recurrent, StateBatch
from archzoo.layers.rope_spec import RopeKeys, RopeSpec
from archzoo.layers.rotary import Rotary, RotaryTable
from archzoo.layers.stateful import looped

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
    "Indexer",
    "LatentAttention",
    "LayerNorm",
    "Paged",
    "PagedAttention",
    "PagedOp",
    "QKNorm",
    "RMSNorm",
    "Recurrent",
    "RopeKeys",
    "RopeSpec",
    "Rotary",
    "RotaryTable",
    "Router",
    "Routing",
    "RowLinear",
    "Scoring",
    "Sharding",
    "SigmoidRouter",
    "StateBatch",
    "TokenCache",
    "launch",
    "looped",
]
