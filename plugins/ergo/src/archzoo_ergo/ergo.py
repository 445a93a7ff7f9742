"""Ergo: a norm on each expert's output, and a learned share of each branch in each channel."""

import math
from functools import partial
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from archzoo import (
    Architecture,
    ByLayer,
    CausalLM,
    Module,
    Op,
    Stored,
    Stream,
    WeightMap,
    WindowedConfig,
    key,
)
from archzoo.layers import (
    MLP,
    Attention,
    Embedding,
    Experts,
    Head,
    RMSNorm,
    RopeKeys,
    RopeSpec,
    Rotary,
    Routing,
    Scoring,
    SigmoidRouter,
)
from archzoo_ergo import examples


class ErgoConfig(WindowedConfig):
    vocab_size: int = 262144
    hidden_size: int = 8192
    first_dense_intermediate_size: int = 32768
    moe_intermediate_size: int = 4096
    shared_intermediate_size: int = 8192
    num_hidden_layers: int = 64
    num_dense_blocks: int = 1
    mlp_layer_types: ByLayer[Literal["dense", "sparse"]] = None
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: int = 8
    sliding_window: int = key(512, "local_attention_window")
    global_attention_every_n_layers: PositiveInt = 4
    global_attention_scale: PositiveFloat | None = None
    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_routed_scaling_factor: float = 8**0.5
    max_position_embeddings: int = 524288
    rms_norm_eps: float = 1e-12
    tie_word_embeddings: Literal[False] = False
    rope: Annotated[RopeSpec, RopeKeys(layer_type="sliding_attention")] = RopeSpec(
        theta=1e6, interleaved=True
    )
    full_rope: None = key(None, "rope_parameters.full_attention")

    def slides(self, i: int) -> bool:
        return (i + 1) % self.global_attention_every_n_layers != 0

    def attention(self, i: int) -> Attention:
        window, size = self.window(i), self.hidden_size // self.num_attention_heads
        gain = None if window else self.global_attention_scale
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope) if window else None,
            window=window,
            scoring=Scoring(scale=gain and gain / math.sqrt(abs(size))),
        )

    def mlp(self, i: int) -> Module:
        types = self.mlp_layer_types
        if i < self.num_dense_blocks if types is None else types[i] == "dense":
            return MLP(self.hidden_size, self.first_dense_intermediate_size, act="relu2")
        return NormedExperts(self)


class NormedExperts(Module):
    """Each choice of an expert runs as a row of its own, so that its output can be normed."""

    keep_fp32 = ("gains",)

    def __init__(self, c: ErgoConfig) -> None:
        super().__init__()
        d, count, scale = c.hidden_size, c.num_experts, c.moe_routed_scaling_factor
        self.router = SigmoidRouter(d, count, c.num_experts_per_tok, normalize=True, scale=scale)
        self.experts = Experts(
            d, c.moe_intermediate_size, None, count=count, act="relu2", gated=False
        )
        self.gains = nn.Parameter(torch.empty(count, d, device="meta"))
        self.shared = MLP(d, c.shared_intermediate_size, act="relu2")
        self.shared_norm = RMSNorm(d, c.rms_norm_eps)

    def forward(self, x: Stream) -> Stream:
        ids, weights = self.router.route(self.router.logits(x), x)
        rows = x.like(x.tensor()[:, None].expand(-1, self.router.top_k, -1).flatten(0, 1))
        alone = Routing(ids.view(-1, 1), torch.ones_like(weights).view(-1, 1))
        outputs = self.experts(rows, alone).tensor().float().unflatten(0, ids.shape)
        normed = F.rms_norm(outputs, x.shape[1:], eps=self.shared_norm.eps) * self.gains[ids]
        return x.like((normed * weights[..., None]).sum(1)) + self.shared_norm(self.shared(x))


class GatedAdd(Op):
    """`s * norm(branch) + sqrt(1 - s * s) * h`, where `s` is `sigmoid(gate)`."""

    keep_fp32 = "gain", "gate"

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.gain, self.gate = nn.Parameter(torch.empty(width)), nn.Parameter(torch.empty(width))
        self.eps = eps

    def reference(self, *tensors: Tensor) -> Tensor:
        h, branch = tensors
        share = self.gate.sigmoid()
        kept = ((1 + share) * (-self.gate).sigmoid()).sqrt()
        normed = F.rms_norm(branch.float(), self.gain.shape, self.gain, self.eps)
        return (share * normed + kept * h).to(h.dtype)


class ErgoBlock(Module):
    def __init__(self, c: ErgoConfig, i: int) -> None:
        super().__init__()
        d, eps = c.hidden_size, c.rms_norm_eps
        self.attn_norm = RMSNorm(d, eps)
        self.attn = c.attention(i)
        self.attn_add = GatedAdd(d, eps)
        self.mlp_norm = RMSNorm(d, eps)
        self.mlp = c.mlp(i)
        self.mlp_add = GatedAdd(d, eps)

    def forward(self, h: Stream) -> Stream:
        h = self.attn_add(h, self.attn(self.attn_norm(h)))
        return self.mlp_add(h, self.mlp(self.mlp_norm(h)))


class ErgoForCausalLM(CausalLM):
    def __init__(self, c: ErgoConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[ErgoBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size),
        )


TURNED = partial(Stored, weight="", transposed=True)
WEIGHTS = WeightMap(
    {
        "embed": ["tok_embeddings", "model.embed_tokens"],
        "norm": ["norm", "model.norm"],
        "head": ["output", "lm_head"],
    },
    blocks=["layers.{i}", "model.layers.{i}"],
    block={
        "{attn,mlp}_norm": ["{attention,ffn}_norm", "{input,pre_feedforward}_layernorm"],
        "attn.{q,k,v}": ["attention.wqkv", "self_attn.qkv_proj"],
        "attn.{q,k}_norm": ["attention.{}_norm", "self_attn.{}_norm"],
        "attn.o": ["attention.wo", "self_attn.o_proj"],
        "{attn,mlp}_add.gain": [
            "post_{attention,ffn}_norm.weight",
            "post_{attention,feedforward}_layernorm.weight",
        ],
        "{attn,mlp}_add.gate": [
            "post_{attention,ffn}_residual.scale",
            "{attention,feedforward}_residual_gate.weight",
        ],
        "mlp.{up,down}": ["feed_forward.{}", "mlp.{}_proj"],
        "mlp.router.weight": [TURNED("feed_forward.gate_kernel"), "mlp.gate.linear.weight"],
        "mlp.router.selection_bias": [
            "feed_forward.router_bias",
            "mlp.gate.e_score_correction_bias",
        ],
        "mlp.experts.{up,down}": [TURNED("feed_forward.{}_proj"), TURNED("mlp.experts.{}_proj")],
        "mlp.gains": [
            "feed_forward.expert_output_norm.scale",
            "mlp.experts.post_expert_norm.weight",
        ],
        "mlp.shared.{up,down}": [
            TURNED("feed_forward.shared_{}_proj"),
            "mlp.shared_experts.{}_proj",
        ],
        "mlp.shared_norm.weight": [
            "feed_forward.shared_expert_output_norm.scale",
            "mlp.shared_experts.norm.weight",
        ],
    },
)

ERGO = Architecture(
    entry_class=ErgoForCausalLM,
    config=ErgoConfig,
    weights=WEIGHTS,
    model_type="ergo",
    examples=examples.ERGO,
)
