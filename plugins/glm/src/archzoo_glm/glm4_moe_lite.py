"""GLM-4.7-Flash (`glm4_moe_lite`): DeepSeek-V3, with a list of the blocks that have experts."""

from archzoo import Architecture, key
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM, ListedMoeConfig
from archzoo_deepseek.deepseek_v3 import DeepseekV3Config, weights
from archzoo_deepseek.mtp import mtp
from archzoo_glm import examples


class Glm4MoeLiteConfig(DeepseekV3Config, ListedMoeConfig):
    vocab_size: int = 154880
    hidden_size: int = 2048
    intermediate_size: int = 10240
    moe_intermediate_size: int = 1536
    num_hidden_layers: int = 47
    first_k_dense_replace: int = 1
    num_attention_heads: int = 20
    q_lora_rank: int | None = 768
    qk_nope_head_dim: int = 192
    qk_rope_head_dim: int = key(64, "head_dim")
    v_head_dim: int = 256
    n_routed_experts: int = key(64, "num_local_experts")
    num_experts_per_tok: int = 4
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.8
    max_position_embeddings: int = 202752
    rms_norm_eps: float = 1e-5


class Glm4MoeLiteForCausalLM(DeepseekMoeForCausalLM):
    pass


GLM4_MOE_LITE = Architecture(
    entry_class=Glm4MoeLiteForCausalLM,
    config=Glm4MoeLiteConfig,
    weights=weights,
    model_type="glm4_moe_lite",
    examples=examples.GLM4_MOE_LITE,
    mtp=mtp(weights, reference="archzoo_deepseek.mtp_references:shared_head"),
)
