"""A.X K1: DeepSeek-V3 with a norm on the output of the experts."""

from pydantic import PositiveInt

from archzoo import Architecture, Stream, WeightMap, key
from archzoo.layers import RMSNorm
from archzoo_axk import examples
from archzoo_deepseek import deepseek_v3
from archzoo_deepseek.decoder import DeepseekMoeBlock, DeepseekMoeForCausalLM, ListedMoeConfig


class AXK1Config(deepseek_v3.DeepseekV3Config, ListedMoeConfig):
    vocab_size: int = 163840
    first_k_dense_replace: int = 1
    moe_layer_freq: PositiveInt = 1  # type: ignore[assignment]
    num_attention_heads: int = 64
    q_lora_rank: int = 1536
    n_routed_experts: int = key(192, "num_local_experts")
    max_position_embeddings: int = 32768

    def has_experts(self, i: int) -> bool:
        if self.mlp_layer_types is not None:
            return self.mlp_layer_types[i] == "sparse"
        return i >= self.first_k_dense_replace and i % self.moe_layer_freq == 0


class AXK1Block(DeepseekMoeBlock):
    def __init__(self, c: AXK1Config, i: int) -> None:
        super().__init__(c, i)
        if self.sparse:
            self.mlp_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)

    def feed_forward(self, x: Stream) -> list[Stream]:
        first, *others = super().feed_forward(x)
        return [self.mlp_out_norm(sum(others, first)) if self.sparse else first]


class AXK1ForCausalLM(DeepseekMoeForCausalLM):
    def __init__(self, c: AXK1Config) -> None:
        super().__init__(c, AXK1Block)


def weights(c: AXK1Config) -> WeightMap:
    base, norm = deepseek_v3.weights(c), "post_mlp_layernorm"
    return WeightMap(
        base.model,
        blocks=base.blocks,
        block={**base.block, "mlp_out_norm": [norm, f"mlp.{norm}"]},
        ignore=[*base.ignore, f"*.{norm}.weight"],  # dense blocks store one that they do not use
    )


AXK1 = Architecture(
    entry_class=AXK1ForCausalLM,
    config=AXK1Config,
    weights=weights,
    model_type="axk1",
    examples=examples.AXK1,
)
