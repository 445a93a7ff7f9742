"""nanochat: norms without weights, RoPE that turns the other way, squared ReLUs, capped logits."""

from torch import Tensor

from archzoo import Architecture, CausalLM, Module, Unsupported, WeightMap
from archzoo.layers import MLP, Attention, Embedding, Head, Rotary
from archzoo_llama.gainless import GainlessRMSNorm
from archzoo_llama.llama import LlamaBlock, LlamaConfig
from archzoo_nanochat import examples


class ReversedRotary(Rotary):
    def frequencies(self, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
        return -super().frequencies(positions, prompt_lengths)


class NanoChatConfig(LlamaConfig):
    vocab_size: int = 50304
    hidden_size: int = 768
    intermediate_size: int = 8192
    num_hidden_layers: int = 12
    num_attention_heads: int = 6
    hidden_act: str = "relu2"
    final_logit_softcapping: float | None = 15.0

    def attention(self, i: int) -> Attention:
        """The QK norm comes after RoPE. It can go first as long as RoPE keeps lengths."""
        if self.rope.kind in ("yarn", "longrope"):
            raise Unsupported(f"rope_type={self.rope.kind!r} is not supported in this family")
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=GainlessRMSNorm.per_head(self.rms_norm_eps),
            rotary=ReversedRotary(self.rope),
        )

    def mlp(self, i: int) -> MLP:
        return MLP(self.hidden_size, self.intermediate_size, act=self.hidden_act)

    def norm(self) -> Module:
        return GainlessRMSNorm(self.hidden_size, self.rms_norm_eps)


class NanoChatForCausalLM(CausalLM):
    def __init__(self, c: NanoChatConfig) -> None:
        d, cap = c.hidden_size, c.final_logit_softcapping
        super().__init__(
            embed=Embedding(c.vocab_size, d),
            enter=c.norm(),
            blocks=[LlamaBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=c.norm(),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, soft_cap=cap),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={"attn.{q,k,v,o}": "self_attn.{}_proj", "mlp.{up,down}": "mlp.fc{1,2}"},
)

NANOCHAT = Architecture(
    entry_class=NanoChatForCausalLM,
    config=NanoChatConfig,
    weights=WEIGHTS,
    model_type="nanochat",
    examples=examples.NANOCHAT,
)
