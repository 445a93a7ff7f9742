"""Kimi Linear: KDA on most layers and MLA without RoPE on the rest, in DeepSeek's MoE decoder."""

from typing import Literal, Self

from pydantic import model_validator

from archzoo import Architecture, ByLayer, Module, WeightMap, key
from archzoo.layers import LatentAttention
from archzoo_deepseek.decoder import (
    DOWN,
    GATE_UP,
    DeepseekMoeForCausalLM,
    ListedMoeConfig,
    weight_map,
)
from archzoo_kimi import examples
from archzoo_kimi.kda import KDA


class KimiLinearConfig(ListedMoeConfig):
    vocab_size: int = 163840
    hidden_size: int = 2304
    intermediate_size: int = 9216
    moe_intermediate_size: int = 1024
    num_hidden_layers: int = 27
    first_k_dense_replace: int = 1
    max_position_embeddings: int = key(1048576, "model_max_length")
    rms_norm_eps: float = 1e-5
    n_routed_experts: int = key(256, "num_experts", "num_local_experts")
    n_shared_experts: int = key(1, "num_shared_experts")
    num_experts_per_tok: int = key(8, "num_experts_per_token")
    n_group: int = key(1, "num_expert_group")
    topk_group: int = 1
    norm_topk_prob: bool | None = key(True, "moe_renormalize")
    routed_scaling_factor: float = 2.446
    num_attention_heads: int = 32
    q_lora_rank: int | None = None
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    attention_bias: bool = False
    linear_num_heads: int = key(32, "linear_attn_config.num_heads")
    linear_head_dim: int = key(128, "linear_attn_config.head_dim")
    linear_conv_kernel_dim: int = key(4, "linear_attn_config.short_conv_kernel_size")
    layer_types: ByLayer[Literal["full_attention", "linear_attention"]] = None
    kda_layers: list[int] | None = key(None, "linear_attn_config.kda_layers")
    full_attn_layers: list[int] | None = key(None, "linear_attn_config.full_attn_layers")
    # The checkpoints' own code reads these; transformers assumes these values.
    mla_use_nope: Literal[True] = True
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    moe_layer_freq: Literal[1] = 1

    @model_validator(mode="after")
    def _every_layer_is_listed(self) -> Self:
        count, kda, full = self.num_hidden_layers, self.kda_layers, self.full_attn_layers
        if self.layer_types is None and kda is not None and full is not None:
            listed = {*kda, *full}
            if len(listed) != count or not all(1 <= number <= count for number in listed):
                raise ValueError(
                    "linear_attn_config's kda_layers and full_attn_layers must list the layers "
                    f"from 1 to num_hidden_layers={count}"
                )
        return self

    def is_linear(self, i: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[i] == "linear_attention"
        if self.kda_layers is None or self.full_attn_layers is None:
            return i == 0 or i % 4 > 0
        return i + 1 in self.kda_layers

    def attention(self, i: int) -> Module:
        if self.is_linear(i):
            return KDA(
                self.hidden_size,
                self.linear_num_heads,
                head_dim=self.linear_head_dim,
                taps=self.linear_conv_kernel_dim,
                act=self.hidden_act,
                eps=self.rms_norm_eps,
                rank=self.linear_head_dim,
                a_shape=(1, 1, self.linear_num_heads, 1),
            )
        return LatentAttention(
            self.hidden_size,
            self.num_attention_heads,
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            rotary_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            rotary=None,
            eps=1e-6,  # whatever rms_norm_eps says
            bias=self.attention_bias,
        )


class KimiLinearForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: KimiLinearConfig) -> WeightMap:
    """Each list has the published name first, and last the one that transformers holds."""
    mlp, attn = ("block_sparse_moe", "mlp"), ("self_attn", "self_attn.forget_gate")
    own = {
        "attn.{q,k,v,b,g_a,q_a,q_b,kv_b,o}": "self_attn.{}_proj",
        "attn.kv_a": "self_attn.kv_a_proj_with_mqa",
        "attn.{q,kv}_norm": "self_attn.{}_a_layernorm",
        "attn.{q,k,v}_conv": ["self_attn.{}_conv1d", "self_attn.conv1d"],
        "attn.{f_a,f}": [at + ".{f_a,f_b}_proj" for at in attn],
        "attn.g": "self_attn.g_b_proj",
        "attn.rule.{A_log,dt_bias}": [at + ".{}" for at in attn],
        "attn.rule.gain": "self_attn.o_norm.weight",
        "dense.{gate,up,down}": ["mlp.{}_proj", "block_sparse_moe.{}_proj", "mlp.{}_proj"],
        "mlp.router.{weight,selection_bias}": [
            at + ".gate.{weight,e_score_correction_bias}" for at in mlp
        ],
        "mlp.{gate,up}": ["block_sparse_moe.experts.{e}.{w1,w3}", GATE_UP],
        "mlp.down": ["block_sparse_moe.experts.{e}.w2", DOWN],
        "shared.{gate,up,down}": [at + ".shared_experts.{}_proj" for at in mlp],
    }
    return weight_map(c, own)


KIMI_LINEAR = Architecture(
    entry_class=KimiLinearForCausalLM,
    config=KimiLinearConfig,
    weights=weights,
    model_type="kimi_linear",
    examples=examples.KIMI_LINEAR,
)
