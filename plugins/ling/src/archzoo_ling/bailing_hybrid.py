"""Ling 3 (`bailing_hybrid`): KDA and gated MLA, in DeepSeek's MoE decoder."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from archzoo import Architecture, ByLayer, Module, WeightMap, key
from archzoo.layers import Activation, RopeSpec
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM, ListedMoeConfig, weight_map
from archzoo_deepseek.deepseek_v3 import DeepseekV3Config
from archzoo_deepseek.gated import GatedLatentAttention
from archzoo_deepseek.mtp import mtp, sparse_block
from archzoo_kimi.kda import KDA
from archzoo_ling import examples


class BailingHybridConfig(DeepseekV3Config, ListedMoeConfig):
    vocab_size: int = 157184
    hidden_size: int = 2560
    intermediate_size: int = 6144
    moe_intermediate_size: int = 768
    num_hidden_layers: int = 42
    first_k_dense_replace: int = 2
    num_nextn_predict_layers: Annotated[int, Field(ge=0, le=64)] = key(
        1, "num_nextn_predict_layers", "num_mtp_layers"
    )
    max_position_embeddings: int = key(262144, "model_max_length")
    n_routed_experts: int = key(512, "num_experts", "num_local_experts")
    n_shared_experts: int = key(1, "num_shared_experts")
    num_experts_per_tok: int = key(8, "num_experts_per_token")
    n_group: int = key(8, "num_expert_group")
    norm_topk_prob: bool | None = key(True, "moe_renormalize")
    expert_swiglu_limit_list: ByLayer[NonNegativeFloat] = key(None, "swiglu_limits")
    share_expert_swiglu_limit_list: ByLayer[NonNegativeFloat] = key(None, "swiglu_limits_shared")
    num_attention_heads: int = 32
    q_lora_rank: int | None = None
    rope: RopeSpec = RopeSpec(theta=6e6, partial=1)
    layer_group_size: PositiveInt = 6
    layer_types: ByLayer[Literal["full_attention", "linear_attention"]] = None
    # transformers saves the RoPE part's size as head_dim, and KDA's sizes under the first names.
    linear_num_heads: int = key(32, "linear_num_heads", "num_attention_heads")
    linear_head_dim: int = key(128, "linear_head_dim", "head_dim")
    linear_conv_kernel_dim: int = key(4, "linear_conv_kernel_dim", "short_conv_kernel_size")
    kda_safe_gate: bool = True
    kda_lower_bound: float = Field(-5.0, le=0, allow_inf_nan=False)
    # The checkpoints' own code reads these; transformers assumes these values.
    no_kda_lora: Literal[True] = True
    use_mla_nope: Literal[False] = False
    rope_interleave: Literal[True] = True
    gated_attention_proj_granularity_type: Literal["head_wise"] = "head_wise"
    scoring_func: Literal["sigmoid"] = key("sigmoid", "score_function")
    moe_router_enable_expert_bias: Literal[True] = True

    @model_validator(mode="after")
    def _is_not_ling_2(self) -> Self:
        if (name := "BailingMoeV2_5ForCausalLM") in (self.architectures or ()):
            raise ValueError(f"{name} (Ling 2.5) has another linear attention; only Ling 3 is read")
        return self

    @model_validator(mode="after")
    def _rotates_all_of_the_rope_part(self) -> Self:
        """`partial_rotary_factor` is that part's share of head_dim. transformers ignores it."""
        if self.rope.partial != 1 and self.rope.kind != "default":
            raise ValueError("partial_rotary_factor does not work with RoPE scaling; remove it")
        self.rope = self.rope.model_copy(update={"partial": None})
        return self

    def activations(self, i: int) -> tuple[Activation, Activation]:
        routed, shared = (
            Activation(self.hidden_act, limit=(limits and limits[i]) or None, limit_after=True)
            for limits in (self.expert_swiglu_limit_list, self.share_expert_swiglu_limit_list)
        )
        return routed, shared

    def attention(self, i: int) -> Module:
        types = self.layer_types
        if types[i] == "full_attention" if types else (i + 1) % self.layer_group_size == 0:
            return self.latent_attention(i, GatedLatentAttention, gate_dim=1)
        return KDA(
            self.hidden_size,
            self.linear_num_heads,
            head_dim=self.linear_head_dim,
            taps=self.linear_conv_kernel_dim,
            act=self.hidden_act,
            eps=self.rms_norm_eps,
            lower_bound=self.kda_lower_bound if self.kda_safe_gate else None,
        )


class BailingHybridForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: BailingHybridConfig) -> WeightMap:
    """Each list has the published name first, and last the one that transformers holds."""
    attn, forget = ("attention", "self_attn"), ("attention", "self_attn.forget_gate")
    own = {
        "attn.{q,k,v,b,g,q_a,q_b,kv_b}": [at + ".{}_proj" for at in attn],
        "attn.kv_a": [at + ".kv_a_proj_with_mqa" for at in attn],
        "attn.{q,kv}_norm": [at + ".{}_a_layernorm" for at in attn],
        "attn.{q,k,v}_conv": ["attention.{}_conv1d", "self_attn.conv1d"],
        "attn.f": [at + ".f_proj" for at in forget],
        "attn.rule.{A_log,dt_bias}": [at + ".{}" for at in forget],
        "attn.rule.gain": [at + ".o_norm.weight" for at in attn],
        "attn.o": ["attention.dense", "attention.o_proj", "self_attn.o_proj"],
        "mlp.router.{weight,selection_bias}": [
            "mlp.gate.{weight,expert_bias}",
            "mlp.gate.{weight,e_score_correction_bias}",
        ],
    }
    usual = weight_map(c, own)
    ends = usual.model | {"embed": ["model.word_embeddings", "model.embed_tokens"]}
    return WeightMap(ends, blocks=usual.blocks, block=usual.block, ignore=usual.ignore)


def mtp_block(c: BailingHybridConfig) -> Module:
    limits = {"expert_swiglu_limit_list": None, "share_expert_swiglu_limit_list": None}
    return sparse_block(c, layer_types=["full_attention"], **limits)


BAILING_HYBRID = Architecture(
    entry_class=BailingHybridForCausalLM,
    config=BailingHybridConfig,
    weights=weights,
    model_type="bailing_hybrid",
    class_names=["BailingMoeV3ForCausalLM"],
    examples=examples.BAILING_HYBRID,
    mtp=mtp(
        weights, block=mtp_block, norm="final_layernorm", reference="archzoo_ling.references:mtp"
    ),
)
