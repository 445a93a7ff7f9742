"""GraniteMoE: stacked experts, and multipliers on the embedding, scores, branches and logits."""

from pydantic import PositiveFloat

from archzoo import Architecture, CausalLM, Stored, Stream, WeightMap
from archzoo.layers import Attention, Embedding, Experts, Head, RMSNorm, Rotary, Router, Scoring
from archzoo_moe import decoder, examples


class GraniteMoeConfig(decoder.MoeConfig):
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    attention_bias: bool = False
    rms_norm_eps: float = 1e-6
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            rotary=Rotary(self.rope),
            scoring=Scoring(scale=self.attention_multiplier),
        )

    def mlp(self, i: int) -> Experts:
        d = self.hidden_size
        router = Router(d, self.num_local_experts, self.num_experts_per_tok, normalize=True)
        return Experts(d, self.intermediate_size, router, act=self.hidden_act)


class GraniteMoeBlock(decoder.MoeBlock):
    def __init__(self, c: GraniteMoeConfig, i: int) -> None:
        super().__init__(c, i)
        self.scale = c.residual_multiplier

    def forward(self, h: Stream) -> Stream:
        h = h + self.scale * self.attn(self.attn_norm(h))
        return h + self.scale * self.mlp(self.mlp_norm(h))


class GraniteMoeForCausalLM(CausalLM):
    def __init__(self, c: GraniteMoeConfig) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=c.embedding_multiplier),
            blocks=[GraniteMoeBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, scale=1 / c.logits_scaling),
        )


MOE = "block_sparse_moe"
WEIGHTS = WeightMap(
    decoder.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        **decoder.WEIGHTS.block,
        "mlp.router": [f"{MOE}.router.layer", f"{MOE}.router"],
        "mlp.{gate,up}": [f"{MOE}.input_linear", Stored(f"{MOE}.experts.gate_up_proj", weight="")],
        "mlp.down": [f"{MOE}.output_linear", Stored(f"{MOE}.experts.down_proj", weight="")],
    },
)

GRANITEMOE = Architecture(
    entry_class=GraniteMoeForCausalLM,
    config=GraniteMoeConfig,
    weights=WEIGHTS,
    model_type="granitemoe",
    examples=examples.GRANITEMOE,
)
