"""What Qwen2-MoE and Qwen3-MoE share: MoE blocks, with dense blocks between them."""

from pydantic import PositiveInt

from archzoo import CausalLM, Module, Stream, WeightMap
from archzoo.layers import Embedding, Experts, GatedMLP, Head, RMSNorm, Router
from archzoo_moe import decoder


class QwenMoeConfig(decoder.MoeConfig):
    vocab_size: int = 151936
    hidden_size: int = 2048
    intermediate_size: int
    moe_intermediate_size: int
    num_hidden_layers: int = 24
    num_experts: int
    num_experts_per_tok: int
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    max_position_embeddings: int = 32768
    use_sliding_window: bool = False
    rms_norm_eps: float = 1e-6

    def is_sparse(self, i: int) -> bool:
        on_step = (i + 1) % self.decoder_sparse_step == 0
        return on_step and self.num_experts > 0 and i not in (self.mlp_only_layers or ())

    def mlp(self, i: int) -> Experts:
        d, top_k = self.hidden_size, self.num_experts_per_tok
        router = Router(d, self.num_experts, top_k, normalize=self.norm_topk_prob)
        return Experts(d, self.moe_intermediate_size, router, act=self.hidden_act)

    def sparse_block(self, i: int) -> Module:
        return decoder.MoeBlock(self, i)


class DenseBlock(Module):
    def __init__(self, c: QwenMoeConfig, i: int) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = c.attention(i)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.dense = GatedMLP(c.hidden_size, c.intermediate_size, act=c.hidden_act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.dense(self.mlp_norm(h))


class QwenMoeForCausalLM(CausalLM):
    def __init__(self, c: QwenMoeConfig) -> None:
        layers = range(c.num_hidden_layers)
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[c.sparse_block(i) if c.is_sparse(i) else DenseBlock(c, i) for i in layers],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    decoder.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        **decoder.WEIGHTS.block,
        "dense.{gate,up,down}": "mlp.{}_proj",
        "shared.{gate,up,down}": "mlp.shared_expert.{}_proj",
        "shared.share": "mlp.shared_expert_gate",
    },
)
