"""Molmo 2's language model: Molmo 3's, with more rows in the embedding and OLMo's options."""

from pydantic import NonNegativeInt

from archzoo import Architecture, CausalLM, Stream, key
from archzoo.layers import Embedding, Head, RopeSpec, Rotary
from archzoo_llama.llama import LlamaBlock
from archzoo_molmo import examples
from archzoo_molmo.molmo3 import Molmo3Config, weight_map


class Molmo2Config(Molmo3Config):
    vocab_size: int = 151936
    additional_vocab_size: NonNegativeInt = 128
    hidden_size: int = 4096
    intermediate_size: int = 12288
    attention_bias: bool = key(False, "qkv_bias")
    rms_norm_eps: float = key(1e-6, "layer_norm_eps")
    norm_after: bool = False
    max_position_embeddings: int = 36864
    rope: RopeSpec = RopeSpec()
    rope_scaling_layers: list[int] | None = None

    def rotary(self, i: int) -> Rotary:
        scaled = self.rope_scaling_layers is None or i in self.rope_scaling_layers
        plain = RopeSpec(theta=self.rope.theta, interleaved=self.rope.interleaved)
        return Rotary(self.rope if scaled else plain)


class NormAfterBlock(LlamaBlock):
    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_norm(self.attn(h))
        return h + self.mlp_norm(self.mlp(h))


class Molmo2ForCausalLM(CausalLM):
    def __init__(self, c: Molmo2Config) -> None:
        block = NormAfterBlock if c.norm_after else LlamaBlock
        super().__init__(
            embed=Embedding(c.vocab_size + c.additional_vocab_size, c.hidden_size),
            blocks=[block(c, i) for i in range(c.num_hidden_layers)],
            norm=c.norm(),
            head=Head(c.hidden_size, c.vocab_size),
        )


MOLMO2 = Architecture(
    entry_class=Molmo2ForCausalLM,
    config=Molmo2Config,
    weights=weight_map("self_attn.", "mlp."),
    model_type="molmo2_text",
    model_types=["molmo2"],
    class_names=["Molmo2ForConditionalGeneration"],
    examples=examples.MOLMO2,
)
