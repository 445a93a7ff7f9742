"""DeepSeek-V4's config, in its published spelling and in transformers'."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from archzoo import Config, key
from archzoo.layers import RopeKeys, RopeSpec

Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
SLIDING: Kind = "sliding_attention"
SPARSE: Kind = "compressed_sparse_attention"
HEAVY: Kind = "heavily_compressed_attention"
_KIND_OF_RATIO = {0: SLIDING, 4: SPARSE, 128: HEAVY}
_ROPE = RopeSpec(partial=1, interleaved=True)
_MAIN, _COMPRESS = (RopeKeys(None, None, None, name) for name in ("main", "compress"))


class DeepseekV4Config(Config):
    vocab_size: int = 129280
    hidden_size: int = 4096
    moe_intermediate_size: int = key(2048, "intermediate_size")
    num_hidden_layers: int = 43
    num_attention_heads: PositiveInt = 64
    head_dim: int = Field(512, gt=0, le=512)
    q_lora_rank: int = 1024
    o_groups: int = Field(8, gt=0, le=256)
    o_lora_rank: int = 1024
    sliding_window: PositiveInt = 128
    layer_types: list[Kind] | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    sparse_rate: int = key(4, "compress_rate_csa", f"compress_rates.{SPARSE}")
    heavy_rate: int = key(128, "compress_rate_hca", f"compress_rates.{HEAVY}")
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 512
    hc_mult: int = Field(4, gt=0, le=8)
    hc_sinkhorn_iters: int = Field(20, gt=0, le=1000)
    hc_eps: NonNegativeFloat = 1e-6
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: int | None = 3
    n_routed_experts: int = key(256, "num_local_experts")
    num_experts_per_tok: int = 6
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    routed_scaling_factor: float = 1.5
    hidden_act: str = "silu"
    swiglu_limit: PositiveFloat = 10.0
    mlp_bias: bool = False
    max_position_embeddings: int = 1048576
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10000.0
    compress_rope_theta: PositiveFloat = 160000.0
    partial_rotary_factor: float | None = None
    qk_rope_head_dim: int | None = None
    rope_scaling: dict[str, Any] | None = None
    rope: Annotated[RopeSpec, _MAIN] = _ROPE
    compress_rope: Annotated[RopeSpec, _COMPRESS] = _ROPE
    # Published configs state these; transformers assumes these values.
    num_key_value_heads: Literal[1] = 1
    n_shared_experts: Literal[1] = 1
    norm_topk_prob: Literal[True] = True
    attention_bias: Literal[False] = False
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    @model_validator(mode="before")
    @classmethod
    def _two_tables(cls, raw: Any) -> Any:
        """A flat RoPE table is that of the compressed layers. Its YaRN leaves cos and sin alone."""
        table = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        if not isinstance(table, dict) or {"main", "compress"} <= table.keys():
            return raw | {"rope_parameters": table}
        width, size = raw.get("qk_rope_head_dim"), raw.get("head_dim", 512)
        stated = isinstance(width, int) and isinstance(size, int) and size > 0
        share = raw.get("partial_rotary_factor") or (width / size if stated else 0.125)
        main = {"rope_theta": raw.get("rope_theta", 1e4), "partial_rotary_factor": share}
        compress = table | main | {"rope_theta": raw.get("compress_rope_theta", 1.6e5)}
        if "yarn" in (table.get("rope_type"), table.get("type")):
            compress = {"attention_factor": 1.0} | compress
        return raw | {"rope_parameters": {"main": main, "compress": compress}}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in "layer_types", "compress_ratios", "mlp_layer_types":  # MTP's may follow
            if (listed := getattr(self, name)) is not None and len(listed) < self.num_hidden_layers:
                raise ValueError(f"{name} has {len(listed)} entries, fewer than num_hidden_layers")
        if self.num_attention_heads * self.head_dim % self.o_groups:
            raise ValueError(f"o_groups is {self.o_groups}, which does not divide the heads' width")
        if not all(1 <= rate <= 1024 for rate in (self.sparse_rate, self.heavy_rate)):
            raise ValueError("compress_rates, compress_rate_csa and compress_rate_hca: 1 to 1024")
        if (kind := self.compress_rope.kind) in ("dynamic", "longrope"):
            raise ValueError(f"rope_type={kind!r} is not supported for compressed keys")
        return self

    def kind(self, i: int) -> Kind:
        if self.layer_types is not None:
            return self.layer_types[i]
        if self.compress_ratios is not None:
            return _KIND_OF_RATIO[self.compress_ratios[i]]
        return SPARSE if i > 2 and i % 2 else HEAVY

    def routes_by_token(self, i: int) -> bool:
        if self.mlp_layer_types is not None:
            return self.mlp_layer_types[i] == "hash_moe"
        return i < (3 if self.num_hash_layers is None else self.num_hash_layers)
