"""LongCat-Flash: blocks of two latent attentions and two MLPs, with experts on a shortcut."""

import math
from functools import partial
from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from archzoo import Architecture, CausalLM, Module, Stored, Stream, Unsupported, WeightMap, key
from archzoo.layers import Embedding, Experts, GatedMLP, Head, RMSNorm, RopeSpec, Router, Routing
from archzoo_deepseek.decoder import DOWN, GATE_UP
from archzoo_deepseek.deepseek_v3 import DeepseekV3Config
from archzoo_longcat import examples


class BiasedRouter(Router):
    """Chooses by `softmax + selection_bias`, and mixes by the softmax times `scale`."""

    keep_fp32 = ("selection_bias",)

    def __init__(self, hidden: int, experts: int, top_k: int, scale: float) -> None:
        super().__init__(hidden, experts, top_k)
        self.selection_bias = nn.Parameter(torch.empty(experts))
        self.scale = scale

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        shares = logits.softmax(-1)
        ids = (shares + self.selection_bias).topk(self.top_k).indices
        return Routing(ids, self.scale * shares.gather(1, ids))


class ShortcutExperts(Module):
    """The router's last `zero_expert_num` experts return their input."""

    def __init__(self, c: "LongcatFlashConfig") -> None:
        super().__init__()
        d, real, top_k = c.hidden_size, c.n_routed_experts, c.num_experts_per_tok
        if top_k > real:
            raise Unsupported(f"moe_topk={top_k} is more than n_routed_experts={real}")
        self.router = BiasedRouter(d, real + c.zero_expert_num, top_k, c.routed_scaling_factor)
        self.real = Experts(d, c.moe_intermediate_size, None, count=real, act=c.hidden_act)

    def forward(self, x: Stream) -> Stream:
        """Real experts with no weight take the places of the others."""
        ids, weights = self.router.route(self.router.logits(x), x)
        shares = weights.new_zeros(len(ids), self.router.outputs).scatter_(1, ids.long(), weights)
        real, identity = shares.tensor_split([self.real.count], 1)
        chosen = real.abs().topk(self.router.top_k).indices
        return x * identity.sum(1, keepdim=True) + self.real(
            x, Routing(chosen, real.gather(1, chosen))
        )


class LongcatFlashConfig(DeepseekV3Config):
    vocab_size: int = 131072
    hidden_size: int = 6144
    intermediate_size: int = key(12288, "intermediate_size", "ffn_hidden_size")
    moe_intermediate_size: int = key(2048, "moe_intermediate_size", "expert_ffn_hidden_size")
    num_layers: int = 28
    num_hidden_layers: int = 0
    """Counts the attentions, and overrules `num_layers` where it is stated."""
    num_attention_heads: int = 64
    q_lora_rank: PositiveInt = 1536
    kv_lora_rank: PositiveInt = 512
    n_routed_experts: int = key(512, "num_local_experts")
    zero_expert_num: NonNegativeInt = Field(256, le=2**16)
    num_experts_per_tok: int = key(12, "num_experts_per_tok", "moe_topk")
    routed_scaling_factor: float = 6.0
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope: RopeSpec = RopeSpec(theta=1e7)
    # Published configs state these, and transformers assumes these values.
    mla_scale_q_lora: Literal[True] = True
    mla_scale_kv_lora: Literal[True] = True
    zero_expert_type: Literal["identity"] = "identity"
    router_bias: Literal[False] = False
    head_dim: int = 64

    @model_validator(mode="after")
    def _check_rope_width(self) -> Self:
        if self.head_dim != self.qk_rope_head_dim:
            raise ValueError("head_dim must equal qk_rope_head_dim")
        return self

    def softmax_scale(self) -> float:
        """With the factor on the queries."""
        return DeepseekV3Config.softmax_scale(self) * math.sqrt(self.hidden_size / self.q_lora_rank)


class LongcatFlashBlock(Module):
    def __init__(self, c: LongcatFlashConfig, i: int) -> None:
        super().__init__()
        d, eps, act = c.hidden_size, c.rms_norm_eps, c.hidden_act
        self.attn_norm0, self.attn0 = RMSNorm(d, eps), c.attention(2 * i)
        self.mlp_norm0, self.mlp0 = RMSNorm(d, eps), GatedMLP(d, c.intermediate_size, act=act)
        self.attn_norm1, self.attn1 = RMSNorm(d, eps), c.attention(2 * i + 1)
        self.mlp_norm1, self.mlp1 = RMSNorm(d, eps), GatedMLP(d, c.intermediate_size, act=act)
        self.experts = ShortcutExperts(c)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn0(self.attn_norm0(h))
        x = self.mlp_norm0(h)
        routed = self.experts(x)
        h = h + self.mlp0(x)
        h = h + self.attn1(self.attn_norm1(h))
        return h + self.mlp1(self.mlp_norm1(h)) + routed


class LongcatFlashForCausalLM(CausalLM):
    def __init__(self, c: LongcatFlashConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[
                LongcatFlashBlock(c, i) for i in range(c.num_hidden_layers // 2 or c.num_layers)
            ],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: LongcatFlashConfig) -> WeightMap:
    """The factor on the latent goes into its norm's gain."""
    scaled = partial(torch.mul, other=math.sqrt(c.hidden_size / c.kv_lora_rank))
    block: dict[str, Any] = {
        "experts.router.weight": "mlp.router.classifier.weight",
        "experts.router.selection_bias": "mlp.router.e_score_correction_bias",
        "experts.real.{gate,up}": ["mlp.experts.{e}.{}_proj", GATE_UP],
        "experts.real.down": ["mlp.experts.{e}.down_proj", DOWN],
    }
    for n in "01":
        block |= {
            f"{{attn,mlp}}_norm{n}": f"{{input,post_attention}}_layernorm.{n}",
            f"attn{n}.{{q_a,q_b,kv_b,o}}": f"self_attn.{n}.{{}}_proj",
            f"attn{n}.{{kv_a,q_norm}}": f"self_attn.{n}.{{kv_a_proj_with_mqa,q_a_layernorm}}",
            f"attn{n}.kv_norm": Stored(f"self_attn.{n}.kv_a_layernorm", transform=scaled),
            f"mlp{n}.{{gate,up,down}}": f"mlps.{n}.{{}}_proj",
        }
    model = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
    return WeightMap(model, blocks="model.layers.{i}", block=block, ignore=["model.mtp*"])


LONGCAT_FLASH = Architecture(
    entry_class=LongcatFlashForCausalLM,
    config=LongcatFlashConfig,
    weights=weights,
    model_type="longcat_flash",
    examples=examples.LONGCAT_FLASH,
)
