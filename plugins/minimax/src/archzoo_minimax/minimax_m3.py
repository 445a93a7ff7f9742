"""MiniMax-M3's language model: GQA over the blocks of keys that an indexer chooses, and experts."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from archzoo import (
    Architecture,
    ArchzooError,
    ByLayer,
    CausalLM,
    Config,
    Module,
    Mtp,
    MtpLM,
    Stored,
    Stream,
    WeightMap,
    key,
)
from archzoo.layers import (
    Activation,
    Attention,
    ColumnLinear,
    Embedding,
    Experts,
    GatedMLP,
    Head,
    RMSNorm,
    RopeSpec,
    Rotary,
    RotaryTable,
    SigmoidRouter,
    TokenCache,
)
from archzoo_deepseek.indexer import Rotate
from archzoo_minimax import examples
from archzoo_minimax.indexer import BlockIndexer

_SPARSE = "sparse_attention_config.sparse_"


class MiniMaxM3Config(Config):
    section = "text_config"

    vocab_size: int = 200064
    hidden_size: int = 6144
    intermediate_size: int = 3072
    dense_intermediate_size: int = 12288
    shared_intermediate_size: int = 3072
    num_hidden_layers: int = 60
    num_attention_heads: int = 64
    num_key_value_heads: int = 4
    head_dim: int = 128
    num_local_experts: int = key(128, "num_experts")
    num_experts_per_tok: int = 4
    routed_scaling_factor: float = 2.0
    swiglu_alpha: float = 1.702
    swiglu_limit: PositiveFloat = 7.0
    max_position_embeddings: int = 524288
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec(theta=5_000_000, partial=1)
    index_n_heads: PositiveInt = key(4, f"{_SPARSE}num_index_heads")
    index_head_dim: PositiveInt = key(128, f"{_SPARSE}index_dim")
    index_block_size: PositiveInt = key(128, f"{_SPARSE}block_size")
    index_topk_blocks: PositiveInt = key(16, f"{_SPARSE}topk_blocks")
    index_local_blocks: NonNegativeInt = key(1, f"{_SPARSE}local_block")
    layer_types: ByLayer[Literal["full_attention", "indexed_attention", "minimax_m3_sparse"]] = None
    sparse_attention_freq: ByLayer[bool] = key(None, f"{_SPARSE}attention_freq")
    mlp_layer_types: ByLayer[Literal["dense", "sparse"]] = None
    moe_layer_freq: ByLayer[bool] = None
    # Published configs state these; transformers assumes these values.
    use_gemma_norm: Literal[True] = True
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_head"] = "per_head"
    attention_output_gate: Literal[False] = False
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    score_type: Literal["max"] = key("max", f"{_SPARSE}score_type")
    init_blocks: Literal[0] = key(0, f"{_SPARSE}init_block")

    def indexed(self, i: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[i] != "full_attention"
        return self.sparse_attention_freq is not None and self.sparse_attention_freq[i]

    def has_experts(self, i: int) -> bool:
        if self.mlp_layer_types is not None:
            return self.mlp_layer_types[i] == "sparse"
        return self.moe_layer_freq is None or self.moe_layer_freq[i]

    def norm(self, size: int) -> RMSNorm:
        return RMSNorm(size, self.rms_norm_eps, offset=1)


class MiniMaxM3Indexer(Module):
    def __init__(self, c: MiniMaxM3Config) -> None:
        super().__init__()
        heads, size, table = (
            c.index_n_heads,
            c.index_head_dim,
            RotaryTable(Rotary(c.rope), c.head_dim),
        )
        if heads != c.num_key_value_heads:
            raise ArchzooError(f"index_n_heads is {heads}; it must equal num_key_value_heads")
        if table.width > size:
            raise ArchzooError(
                f"index_head_dim is {size}, but RoPE rotates {table.width} dimensions"
            )
        self.q, self.k = (
            ColumnLinear(c.hidden_size, heads * size),
            ColumnLinear(c.hidden_size, size),
        )
        self.rotate_q, self.rotate_k = (Rotate(table, size, norm=c.norm(size)) for _ in "qk")
        self.keys = TokenCache(size)
        blocks = c.index_block_size, c.index_local_blocks
        self.choose = BlockIndexer(c.index_topk_blocks, heads, size, *blocks)

    def forward(self, x: Stream) -> Stream:
        return self.choose(self.rotate_q(self.q(x)), self.keys(self.rotate_k(self.k(x))))


class MiniMaxM3Block(Module):
    def __init__(self, c: MiniMaxM3Config, i: int) -> None:
        super().__init__()
        d, act = c.hidden_size, Activation("silu", c.swiglu_limit, 1.0, c.swiglu_alpha)
        self.attn_norm = c.norm(d)
        self.attn = Attention(
            d,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            qk_norm=RMSNorm.per_head(c.rms_norm_eps, offset=1),
            rotary=Rotary(c.rope),
            indexer=MiniMaxM3Indexer(c) if c.indexed(i) else None,
        )
        self.mlp_norm = c.norm(d)
        self.sparse = c.has_experts(i)
        if not self.sparse:
            self.dense = GatedMLP(d, c.dense_intermediate_size, act=act)
            return
        top_k, scale = c.num_experts_per_tok, c.routed_scaling_factor
        router = SigmoidRouter(d, c.num_local_experts, top_k, normalize=True, scale=scale)
        self.mlp = Experts(d, c.intermediate_size, router, act=act)
        self.shared = GatedMLP(d, c.shared_intermediate_size, act=act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        x = self.mlp_norm(h)
        return h + self.mlp(x) + self.shared(x) if self.sparse else h + self.dense(x)


class MiniMaxM3VLForCausalLM(CausalLM):
    def __init__(self, c: MiniMaxM3Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[MiniMaxM3Block(c, i) for i in range(c.num_hidden_layers)],
            norm=c.norm(c.hidden_size),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


class MiniMaxM3Mtp(MtpLM):
    def __init__(self, c: MiniMaxM3Config) -> None:
        kinds = {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}
        block, d = MiniMaxM3Block(c.model_copy(update=kinds), 0), c.hidden_size
        super().__init__(vocab=c.vocab_size, hidden=d, blocks=[block], norm=lambda: c.norm(d))


_MOE, _SHARED = "block_sparse_moe.", "block_sparse_moe.shared_experts."
WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "{attn,mlp}_norm": "{input,post_attention}_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_norm",
        "attn.indexer.{q,k}": ["self_attn.indexer.{}_proj", "self_attn.index_{}_proj"],
        "attn.indexer.rotate_{q,k}.norm": ["self_attn.indexer.{}_norm", "self_attn.index_{}_norm"],
        "dense.{gate,up}": ["mlp.gate_up_proj", "mlp.{}_proj"],
        "dense.down": "mlp.down_proj",
        "mlp.router.weight": ["mlp.gate.weight", _MOE + "gate.weight"],
        "mlp.router.selection_bias": [
            "mlp.gate.e_score_correction_bias",
            _MOE + "e_score_correction_bias",
        ],
        "mlp.{gate,up}": [
            Stored("mlp.experts.gate_up_proj", weight=""),
            _MOE + "experts.{e}.w{1,3}",
        ],
        "mlp.down": [Stored("mlp.experts.down_proj", weight=""), _MOE + "experts.{e}.w2"],
        "shared.{gate,up}": ["mlp.shared_experts.gate_up_proj", _SHARED + "{}_proj"],
        "shared.down": ["mlp.shared_experts.down_proj", _SHARED + "down_proj"],
    },
    ignore=["patch_merge_mlp.*", "mtp.*", "*.mtp.*"],
)
MTP_WEIGHTS = WeightMap(
    {
        "{embed_norm,state_norm,proj}": "model.mtp.layers.0.{enorm,hnorm,eh_proj}",
        "norm": "model.mtp.layers.0.final_layernorm",
    },
    blocks="model.mtp.layers.{i}.transformer_layer",
    block=WEIGHTS.block,
)

MINIMAX_M3 = Architecture(
    entry_class=MiniMaxM3VLForCausalLM,
    config=MiniMaxM3Config,
    weights=WEIGHTS,
    model_type="minimax_m3_vl_text",
    model_types=["minimax_m3_vl"],
    class_names=["MiniMaxM3SparseForConditionalGeneration"],
    examples=examples.MINIMAX_M3,
    mtp=Mtp(
        entry_class=MiniMaxM3Mtp, weights=MTP_WEIGHTS, reference="archzoo_minimax.references:mtp"
    ),
)
