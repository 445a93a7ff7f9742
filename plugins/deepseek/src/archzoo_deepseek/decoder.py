"""DeepSeek's MoE decoder: some dense blocks, then sigmoid-routed experts and a shared expert.

A family supplies its config's defaults, its attention, and that attention's tensor names.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from archzoo import ByLayer, CausalLM, Config, Module, Stored, Stream, WeightMap
from archzoo.layers import (
    Activation,
    Embedding,
    Experts,
    GatedMLP,
    Head,
    RMSNorm,
    Router,
    SigmoidRouter,
)


class MoeDecoderConfig(Config):
    """All that the blocks need. A family with another routing rule derives from this."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    moe_intermediate_size: int
    num_hidden_layers: int
    num_nextn_predict_layers: int | None = Field(1, ge=0, le=64)
    hidden_act: str = "silu"
    rms_norm_eps: float
    tie_word_embeddings: bool = False

    @abstractmethod
    def attention(self, i: int) -> Module: ...

    @abstractmethod
    def has_experts(self, i: int) -> bool: ...

    @abstractmethod
    def router(self) -> Router: ...

    @abstractmethod
    def shared_width(self) -> int | None:
        """That of the shared expert, if there is one."""

    def activations(self, i: int) -> tuple[str | Activation, str | Activation]:
        """Those of block `i`'s routed experts and of its shared one."""
        return self.hidden_act, self.hidden_act


class DeepseekMoeConfig(MoeDecoderConfig):
    first_k_dense_replace: int
    n_routed_experts: int
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    n_group: int
    topk_group: int
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float

    def has_experts(self, i: int) -> bool:
        return i >= self.first_k_dense_replace

    def router(self) -> Router:
        return SigmoidRouter(
            self.hidden_size,
            self.n_routed_experts,
            self.num_experts_per_tok,
            groups=self.n_group,
            top_groups=self.topk_group,
            normalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
        )

    def shared_width(self) -> int | None:
        return self.moe_intermediate_size * self.n_shared_experts


class ListedMoeConfig(DeepseekMoeConfig):
    """For a family whose config may list which blocks have experts."""

    mlp_layer_types: ByLayer[Literal["dense", "sparse"]] = None

    def has_experts(self, i: int) -> bool:
        types = self.mlp_layer_types
        return i >= self.first_k_dense_replace if types is None else types[i] == "sparse"


class QwenKeysConfig(MoeDecoderConfig):
    """For a family that spells its experts as Qwen-MoE does, and has them in every block."""

    router_class: ClassVar[Callable[..., Router]] = Router

    num_experts: int
    num_experts_per_tok: int
    norm_topk_prob: bool = True
    shared_expert_intermediate_size: int

    def has_experts(self, i: int) -> bool:
        return True

    def router(self) -> Router:
        sizes = self.hidden_size, self.num_experts, self.num_experts_per_tok
        return type(self).router_class(*sizes, normalize=self.norm_topk_prob)

    def shared_width(self) -> int:
        return self.shared_expert_intermediate_size


class DeepseekMoeBlock(Module):
    def __init__(self, c: MoeDecoderConfig, i: int) -> None:
        super().__init__()
        d = c.hidden_size
        self.attn_norm = RMSNorm(d, c.rms_norm_eps)
        self.attn = c.attention(i)
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps)
        self.sparse = c.has_experts(i)
        if not self.sparse:
            self.dense = GatedMLP(d, c.intermediate_size, act=c.hidden_act)
            return
        (routed, shared), width = c.activations(i), c.shared_width()
        self.mlp = Experts(d, c.moe_intermediate_size, c.router(), act=routed)
        self.shared = None if width is None else GatedMLP(d, width, act=shared)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return sum(self.feed_forward(self.mlp_norm(h)), h)

    def feed_forward(self, x: Stream) -> list[Stream]:
        """The terms of the MLP's output."""
        if not self.sparse:
            return [self.dense(x)]
        return [self.mlp(x)] if self.shared is None else [self.mlp(x), self.shared(x)]


class DeepseekMoeForCausalLM(CausalLM):
    def __init__(
        self, c: MoeDecoderConfig, block: Callable[[Any, int], Module] = DeepseekMoeBlock
    ) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


ROUTER = "mlp.router.{weight,selection_bias}"
GATE_UP, DOWN = (Stored(f"mlp.experts.{name}_proj", weight="") for name in ("gate_up", "down"))
FEED_FORWARD: dict[str, Any] = {
    "dense.{gate,up,down}": "mlp.{}_proj",
    ROUTER: "mlp.gate.{weight,e_score_correction_bias}",
    "mlp.{gate,up}": ["mlp.experts.{e}.{}_proj", GATE_UP],
    "mlp.down": ["mlp.experts.{e}.down_proj", DOWN],
    "shared.{gate,up,down}": "mlp.shared_experts.{}_proj",
}
ATTENTION: dict[str, Any] = {
    "attn.{q,k,v,o}": "self_attn.{}_proj",
    "attn.{q,k}_norm": "self_attn.{}_norm",
}
"""The usual names, for a family whose attention is not latent."""


def weight_map(c: MoeDecoderConfig, own: Mapping[str, Any]) -> WeightMap:
    """`own` has the attention's names, and any that are not DeepSeek's.

    The multi-token prediction (MTP) layers, after the last block or apart, are no part of it.
    """
    blocks, extra = c.num_hidden_layers, c.num_nextn_predict_layers or 0
    return WeightMap(
        {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
        blocks="model.layers.{i}",
        block={
            "attn_norm": "input_layernorm",
            "mlp_norm": "post_attention_layernorm",
            **FEED_FORWARD,
            **own,
        },
        ignore=[
            *(f"model.layers.{i}.*" for i in range(blocks, blocks + extra)),
            "mtp.*",
            "model.mtp[._]*",
        ],
    )
