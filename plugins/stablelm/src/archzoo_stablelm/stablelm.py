"""StableLM: Llama with LayerNorms and partial RoPE, and optionally parallel branches."""

from archzoo import Architecture, Module, Stream, WeightMap
from archzoo.layers import Attention, LayerNorm, RopeSpec, Rotary
from archzoo_llama import llama
from archzoo_llama.llama import LlamaBlock, LlamaConfig, LlamaForCausalLM
from archzoo_stablelm import examples


class StableLmConfig(LlamaConfig):
    vocab_size: int = 50304
    hidden_size: int = 2560
    intermediate_size: int = 6912
    num_key_value_heads: int = 32
    max_position_embeddings: int = 4096
    layer_norm_eps: float = 1e-5
    use_qkv_bias: bool = False
    use_parallel_residual: bool = False
    qk_layernorm: bool = False
    rope: RopeSpec = RopeSpec(partial=0.25)

    def attention(self, i: int) -> Attention:
        size = self.hidden_size // self.num_attention_heads
        qk_norm = LayerNorm.per_head(self.layer_norm_eps, bias=False, shared=False)
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            bias=self.use_qkv_bias,
            out_bias=False,
            qk_norm=qk_norm if self.qk_layernorm else None,
            rotary=Rotary(self.rope, width=int(size * (self.rope.partial or 1))),
        )

    def norm(self) -> LayerNorm:
        return LayerNorm(self.hidden_size, self.layer_norm_eps)


class ParallelBlock(Module):
    def __init__(self, c: StableLmConfig, i: int) -> None:
        super().__init__()
        self.attn_norm = c.norm()
        self.attn = c.attention(i)
        self.mlp = c.mlp(i)

    def forward(self, h: Stream) -> Stream:
        x = self.attn_norm(h)
        return h + self.attn(x) + self.mlp(x)


class StableLmForCausalLM(LlamaForCausalLM):
    def __init__(self, c: StableLmConfig) -> None:
        super().__init__(c, ParallelBlock if c.use_parallel_residual else LlamaBlock)


WEIGHTS = WeightMap(
    llama.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={**llama.WEIGHTS.block, "attn.{q,k}_norm": "self_attn.{}_layernorm.norms.{e}"},
)

STABLELM = Architecture(
    entry_class=StableLmForCausalLM,
    config=StableLmConfig,
    weights=WEIGHTS,
    model_type="stablelm",
    examples=examples.STABLELM,
)
