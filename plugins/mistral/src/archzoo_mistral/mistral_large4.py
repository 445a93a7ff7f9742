"""Mistral Large 4's language model: sparse MLA, every fourth without RoPE, and softmax routing."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from archzoo import Architecture, ByLayer, CausalLM, Module, Stream, Unsupported, WeightMap, key
from archzoo.layers import Embedding, Head, Heads, RMSNorm, RotaryTable, Router, Routing
from archzoo_deepseek.decoder import DOWN, GATE_UP, DeepseekMoeBlock
from archzoo_glm.glm_moe_dsa import GlmMoeDsaConfig, Reuse, sharing_choices
from archzoo_mistral import examples
from archzoo_mistral.large4_attention import Large4Attention, Large4Indexer, LearnedRotary

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2048.0, "attention_factor": 1.0}


class MistralLarge4Config(GlmMoeDsaConfig):
    section = "text_config"

    vocab_size: int = 204800
    intermediate_size: int = 24576
    moe_intermediate_size: int = 6144
    num_hidden_layers: int = 72
    first_k_dense_replace: int = 1
    qk_nope_head_dim: int = 64
    v_head_dim: int = 128
    no_rope_layers: ByLayer[int] = None  # despite the name, 1 where a layer has RoPE
    no_rope_layer_interval: PositiveInt = 4
    kv_source_layers: ByLayer[NonNegativeInt] = None
    n_routed_experts: int = key(128, "num_experts", "num_local_experts")
    num_experts_per_tok: int = 4
    n_group: Literal[1] = 1
    topk_group: Literal[1] = 1
    routed_scaling_factor: float = 1.0
    scoring_func: Literal["softmax"] = "softmax"  # type: ignore[assignment]
    final_logit_softcapping: PositiveFloat = 30.0
    max_position_embeddings: int = 1048576

    @model_validator(mode="before")
    @classmethod
    def _scaled_unless_stated(cls, raw: Any) -> Any:
        """With no RoPE table there is YaRN, whatever `rope_theta` is."""
        if raw.get("rope_parameters") is not None or raw.get("rope_scaling"):
            return raw
        return raw | {"rope_parameters": _YARN | {"original_max_position_embeddings": 512}}

    def rotates(self, i: int) -> bool:
        listed = self.no_rope_layers
        return bool((i + 1) % self.no_rope_layer_interval if listed is None else listed[i])

    def kv_source(self, i: int) -> int:
        """transformers gives a block the latest shared latent of its kind, with RoPE or without."""
        sources = self.kv_source_layers
        if sources is None or sources[i] == i:
            return i
        shared = (j for j in range(i) if j in sources[j + 1 :])
        latest = max((j for j in shared if self.rotates(j) == self.rotates(i)), default=None)
        if sources[i] != latest or sources[latest] != latest:
            raise Unsupported(
                f"kv_source_layers[{i}] must be the latest shared layer of its kind, with RoPE or "
                "without, and one that has a latent of its own"
            )
        return latest

    def attention(self, i: int, rotary: LearnedRotary | None = None) -> Module:
        """The model passes its one `rotary`."""
        d, rotated = self.hidden_size, 0 if rotary is None else self.qk_rope_head_dim
        table = None if rotary is None else RotaryTable(rotary, rotated)
        index = Heads(self.index_n_heads, self.index_head_dim)
        return Large4Attention(
            d,
            self.num_attention_heads,
            kv_rank=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim + self.qk_rope_head_dim - rotated,
            rotary_dim=rotated,
            value_dim=self.v_head_dim,
            rotary=rotary,
            scale=self.softmax_scale(),
            eps=self.rms_norm_eps,
            bias=self.attention_bias,
            indexer=Reuse() if self.reuses(i) else Large4Indexer(d, index, self.index_topk, table),
        )

    def router(self) -> Router:
        return ScaledRouter(self)


class ScaledRouter(Router):
    def __init__(self, c: MistralLarge4Config) -> None:
        super().__init__(c.hidden_size, c.n_routed_experts, c.num_experts_per_tok, normalize=True)
        self.scale = c.routed_scaling_factor

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        ids, weights = super().choose(logits, x)
        return Routing(ids, weights if self.scale == 1 else weights * self.scale)


class MistralLarge4ForCausalLM(CausalLM):
    def __init__(self, c: MistralLarge4Config) -> None:
        d, rotary = c.hidden_size, LearnedRotary(c.rope, c.qk_rope_head_dim)
        blocks: list[Any] = [DeepseekMoeBlock(c, i) for i in range(c.num_hidden_layers)]
        for i, block in enumerate(blocks):
            if c.rotates(i):
                block.attn = c.attention(i, rotary)
            if (source := c.kv_source(i)) != i:
                block.attn.read_from(blocks[source].attn)
        cap = c.final_logit_softcapping
        super().__init__(
            embed=Embedding(c.vocab_size, d),
            blocks=sharing_choices(c, blocks),
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, soft_cap=cap),
        )


def weights(c: MistralLarge4Config) -> WeightMap:
    """In Mistral's own names, and as transformers holds it."""
    held = "model.language_model"
    model = {
        "embed": ["tok_embeddings", f"{held}.embed_tokens"],
        "norm": ["norm", f"{held}.norm"],
        "head": ["output", "lm_head"],
    }
    alphas = [f"blocks.{i}.attn.rotary.alpha" for i in range(c.num_hidden_layers) if c.rotates(i)]
    model |= {name: ["lerope.alpha", f"{held}.rotary_emb.alpha"] for name in alphas[:1]}
    attn = "attention", "self_attn"
    scales = ".ssmax_scaling.{s,b}", ".softmax_scaling.{scale,bias}"
    return WeightMap(
        model,
        blocks=["layers.{i}", held + ".layers.{i}"],
        block={
            "{attn,mlp}_norm": ["{attention,ffn}_norm", "{input,post_attention}_layernorm"],
            "attn.{q,kv_b,o}": ["attention.w{}", "self_attn.{}_proj"],
            "attn.kv_a": ["attention.wkv_a_with_mqa", "self_attn.kv_a_proj_with_mqa"],
            "attn.kv_norm": ["attention.kv_a_norm", "self_attn.kv_a_layernorm"],
            "attn.q_scale.{scale,shift}": [attn[0] + scales[0], attn[1] + scales[1]],
            "attn.indexer.q_scale.{scale,shift}": [
                f"{at}.indexer{names}" for at, names in zip(attn, scales, strict=True)
            ],
            "attn.indexer.{q,k,weights,q_norm,k_norm}": [
                at + ".indexer.{wq_b,wk,weights_proj,q_input_norm,k_norm}" for at in attn
            ],
            "dense.{gate,up,down}": ["feed_forward.w{1,3,2}", "mlp.{}_proj"],
            "mlp.router": ["gate", "mlp.gate"],
            "mlp.{gate,up}": ["experts.{e}.w{1,3}", GATE_UP],
            "mlp.down": ["experts.{e}.w2", DOWN],
            "shared.{gate,up,down}": ["shared_experts.w{1,3,2}", "mlp.shared_experts.{}_proj"],
        },
        ignore=[
            *("*mtp_dspark.*", "vision_*", "patch_merger.*", "pre_mm_projector_norm.*"),
            *([] if alphas else ["*.alpha"]),
        ],
    )


MISTRAL_LARGE4 = Architecture(
    entry_class=MistralLarge4ForCausalLM,
    config=MistralLarge4Config,
    weights=weights,
    model_type="mistral_large4_text",
    model_types=["mistral_large4"],
    class_names=["MistralLarge4ForConditionalGeneration"],
    examples=examples.MISTRAL_LARGE4,
)
