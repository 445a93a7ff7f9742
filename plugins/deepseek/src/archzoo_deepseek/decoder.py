"""DeepSeek's MoE decoder: some dense blocks, then sigmoid-routed experts and a shared expert.

A family supplies its config's defaults, its attention, and that attention's tensor names.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from archzoo import CausalLM, Config, Module, Stored, Stream, WeightMap
from archzoo.layers import Embedding, Experts, GatedMLP, Head, RMSNorm, SigmoidRouter


class DeepseekMoeConfig(Config):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    moe_intermediate_size: int
    num_hidden_layers: int
    first_k_dense_replace: int
    num_nextn_predict_layers: int = Field(1, ge=0, le=64)
    n_routed_experts: int
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    n_group: int
    topk_group: int
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float
    hidden_act: str = "silu"
    rms_norm_eps: float
    tie_word_embeddings: bool = False

    @abstractmethod
    def attention(self, i: int) -> Module: ...

    def has_experts(self, i: int) -> bool:
        return i >= self.first_k_dense_replace


class ListedMoeConfig(DeepseekMoeConfig):
    """For a family whose config may list which blocks have experts."""

    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def has_experts(self, i: int) -> bool:
        types = self.mlp_layer_types
        return i >= self.first_k_dense_replace if types is None else types[i] == "sparse"

    @model_validator(mode="after")
    def _one_type_a_block(self) -> Self:
        if self.mlp_layer_types is not None and len(self.mlp_layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"mlp_layer_types has {len(self.mlp_layer_types)} entries, "
                f"but num_hidden_layers is {self.num_hidden_layers}"
            )
        return self


class DeepseekMoeBlock(Module):
    def __init__(self, c: DeepseekMoeConfig, i: int) -> None:
        super().__init__()
        d, width, act = c.hidden_size, c.moe_intermediate_size, c.hidden_act
        self.attn_norm = RMSNorm(d, c.rms_norm_eps)
        self.attn = c.attention(i)
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps)
        self.sparse = c.has_experts(i)
        if not self.sparse:
            self.dense = GatedMLP(d, c.intermediate_size, act=act)
            return
        router = SigmoidRouter(
            d,
            c.n_routed_experts,
            c.num_experts_per_tok,
            groups=c.n_group,
            top_groups=c.topk_group,
            normalize=bool(c.norm_topk_prob),
            scale=c.routed_scaling_factor,
        )
        self.mlp = Experts(d, width, router, act=act)
        self.shared = GatedMLP(d, width * c.n_shared_experts, act=act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        x = self.mlp_norm(h)
        return h + self.mlp(x) + self.shared(x) if self.sparse else h + self.dense(x)


class DeepseekMoeForCausalLM(CausalLM):
    def __init__(self, c: DeepseekMoeConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[DeepseekMoeBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weight_map(c: DeepseekMoeConfig, own: Mapping[str, str | Sequence[str]]) -> WeightMap:
    """`own` has the attention's names, and any that are not DeepSeek's.

    The multi-token prediction (MTP) layers, which follow the last block, are not loaded.
    """
    gate_up, down = (Stored(f"mlp.experts.{name}_proj", weight="") for name in ("gate_up", "down"))
    return WeightMap(
        {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
        blocks="model.layers.{i}",
        block={
            "attn_norm": "input_layernorm",
            "mlp_norm": "post_attention_layernorm",
            "dense.{gate,up,down}": "mlp.{}_proj",
            "mlp.router.{weight,selection_bias}": "mlp.gate.{weight,e_score_correction_bias}",
            "mlp.{gate,up}": ["mlp.experts.{e}.{}_proj", gate_up],
            "mlp.down": ["mlp.experts.{e}.down_proj", down],
            "shared.{gate,up,down}": "mlp.shared_experts.{}_proj",
            **own,
        },
        ignore=[
            f"model.layers.{c.num_hidden_layers + i}.*" for i in range(c.num_nextn_predict_layers)
        ],
    )
