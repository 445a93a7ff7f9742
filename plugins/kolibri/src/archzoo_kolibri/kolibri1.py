"""Kolibri 1: RoPE only in the windows, sandwich norms, and experts chosen by a biased logit."""

import torch
from torch import Tensor, nn

from archzoo import Architecture, Stream, WeightMap, WindowedConfig, key
from archzoo.layers import Attention, RMSNorm, RopeSpec, Rotary, Router, Routing
from archzoo_deepseek.decoder import (
    ATTENTION,
    FEED_FORWARD,
    ROUTER,
    DeepseekMoeForCausalLM,
    QwenKeysConfig,
    weight_map,
)
from archzoo_deepseek.sandwich import SandwichBlock
from archzoo_kolibri import examples


class LogitRouter(Router):
    """Chooses by `logit + selection_bias`, and mixes by the sigmoids of the logits."""

    keep_fp32 = ("selection_bias",)

    def __init__(self, hidden: int, experts: int, top_k: int, normalize: bool) -> None:
        super().__init__(hidden, experts, top_k, normalize=normalize)
        self.selection_bias = nn.Parameter(torch.empty(experts))

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        ids = (logits + self.selection_bias).topk(self.top_k).indices
        weights = logits.gather(1, ids).sigmoid()
        return Routing(ids, weights / weights.sum(1, keepdim=True) if self.normalize else weights)


class Kolibri1Config(QwenKeysConfig, WindowedConfig):
    router_class = LogitRouter

    vocab_size: int = 128000
    hidden_size: int = 2560
    intermediate_size: int = 0  # no block is dense
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    num_hidden_layers: int = 50
    num_attention_heads: int = 48
    num_key_value_heads: int = 4
    head_dim: int = 128
    sliding_window: int | None = 513
    num_experts: int = key(384, "num_local_experts")
    num_experts_per_tok: int = 6
    norm_topk_prob: bool = False
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-6
    rope: RopeSpec = RopeSpec()

    def slides(self, i: int) -> bool:
        return (i + 1) % 5 != 0

    def attention(self, i: int) -> Attention:
        rotates = self.window(i) or self.sliding_window is None
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope) if rotates else None,
            window=self.window(i),
        )


class Kolibri1ForCausalLM(DeepseekMoeForCausalLM):
    def __init__(self, c: Kolibri1Config) -> None:
        super().__init__(c, SandwichBlock)


def weights(c: Kolibri1Config) -> WeightMap:
    own = {
        "{attn,mlp}_out_norm": ["post_{attn,ffn}_norm", "post_{self_attn,mlp}_layernorm"],
        ROUTER: ["{mlp.gate.weight,moe.router.expert_bias}", FEED_FORWARD[ROUTER]],
    }
    return weight_map(c, ATTENTION | own)


KOLIBRI1 = Architecture(
    entry_class=Kolibri1ForCausalLM,
    config=Kolibri1Config,
    weights=weights,
    model_type="kolibri1",
    examples=examples.KOLIBRI1,
)
