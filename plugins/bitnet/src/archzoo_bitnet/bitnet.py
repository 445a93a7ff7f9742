"""BitNet: Llama with a norm before each sub-layer's last projection."""

from archzoo import Architecture, Module, Stream, WeightMap
from archzoo.layers import Attention, GatedMLP, PagedAttention, RMSNorm, RopeSpec, Rotary
from archzoo_bitnet import examples
from archzoo_llama import llama


class NormedAttention(Attention):
    def __init__(self, c: "BitNetConfig") -> None:
        super().__init__(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            rotary=Rotary(c.rope),
        )
        self.norm = RMSNorm(self.o.inputs, c.rms_norm_eps)

    def forward(self, x: Stream) -> Stream:
        return self.o(self.norm(PagedAttention.forward(self, self.qkv(x))))


class NormedMLP(GatedMLP):
    def __init__(self, c: "BitNetConfig") -> None:
        super().__init__(c.hidden_size, c.intermediate_size, act=c.hidden_act)
        self.norm = RMSNorm(c.intermediate_size, c.rms_norm_eps)

    def forward(self, x: Stream) -> Stream:
        return self.down(self.norm(self.gate_up(x)))


class BitNetConfig(llama.LlamaConfig):
    vocab_size: int = 128256
    hidden_size: int = 2560
    intermediate_size: int = 6912
    num_hidden_layers: int = 30
    num_attention_heads: int = 20
    num_key_value_heads: int | None = 5
    hidden_act: str = "relu2"
    rms_norm_eps: float = 1e-5
    rope: RopeSpec = RopeSpec(theta=5e5)

    def attention(self, i: int) -> Attention:
        return NormedAttention(self)

    def mlp(self, i: int) -> Module:
        return NormedMLP(self)


class BitNetForCausalLM(llama.LlamaForCausalLM):
    pass


WEIGHTS = WeightMap(
    llama.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={**llama.WEIGHTS.block, "{attn,mlp}.norm": "{self_attn.attn,mlp.ffn}_sub_norm"},
)

BITNET = Architecture(
    entry_class=BitNetForCausalLM,
    config=BitNetConfig,
    weights=WEIGHTS,
    model_type="bitnet",
    examples=examples.BITNET,
)
