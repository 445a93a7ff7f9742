"""Weight maps. Published checkpoints interleave the rows of gate and up."""

from collections.abc import Sequence
from typing import Any

from archzoo import Stored, WeightMap
from archzoo_inkling.config import BaseConfig

IGNORED = "model.mtp.*", "mtp.*", "model.audio.*", "model.visual.*"


def _stack(name: str, groups: int = 1) -> Stored:
    return Stored(name, weight="", groups=groups)


def inkling(dense: int, width: int) -> WeightMap:
    """As transformers saves the language model, and as published. It takes both MLPs' widths."""
    return WeightMap(
        {
            "embed": ["model.embed_tokens", "model.llm.embed"],
            "enter": ["model.embed_tokens.embed_norm", "model.llm.embed_norm"],
            "norm": ["model.norm", "model.llm.norm"],
            "head": ["lm_head", "model.llm.unembed"],
        },
        blocks=["model.layers.{i}", "model.llm.layers.{i}"],
        block={
            "attn_norm": ["input_layernorm", "attn_norm"],
            "mlp_norm": ["post_attention_layernorm", "mlp_norm"],
            "{attn,mlp}_conv": ["{}_sconv.conv1d", "{}_sconv"],
            "attn.{q,k,v,r,o}": ["self_attn.{}_proj", "attn.{wq_du,wk_dv,wv_dv,wr_du,wo_ud}"],
            "attn.{k,v}_conv": ["self_attn.{}_sconv.conv1d", "attn.{}_sconv"],
            "attn.heads.{q,k}_norm": ["self_attn.{}_norm", "attn.{}_norm"],
            "attn.bias": ["self_attn.rel_logits_proj", "attn.rel_logits_proj"],
            "mlp.{gate,up}": ["mlp.{}_proj", Stored("mlp.w13_dn", groups=dense)],
            "mlp.down": ["mlp.down_proj", "mlp.w2_md"],
            "mlp.scale": "mlp.global_scale",
            "mlp.routed.router.{weight,selection_bias,scale}": [
                "mlp.gate.{weight,e_score_correction_bias,global_scale}",
                "mlp.gate.{weight,bias,global_scale}",
            ],
            "mlp.routed.{gate,up}": [
                _stack("mlp.experts.gate_up_proj"),
                _stack("mlp.experts.w13_weight", width),
            ],
            "mlp.routed.down": [_stack("mlp.experts.down_proj"), _stack("mlp.experts.w2_weight")],
            "mlp.shared.{gate,up}": [
                _stack("mlp.shared_experts.{}_proj"),
                _stack("mlp.shared_experts.shared_w13_weight", width),
            ],
            "mlp.shared.down": [
                _stack("mlp.shared_experts.down_proj"),
                _stack("mlp.shared_experts.shared_w2_weight"),
            ],
        },
        ignore=IGNORED,
    )


def mtp(dense: int, width: int) -> WeightMap:
    inputs = "model.mtp.layers.0.{embed_norm,hidden_norm,input_proj}"
    return WeightMap(
        {"{embed_norm,state_norm,proj}": inputs, "norm": "model.mtp.chain_norm"},
        blocks="model.mtp.layers.{i}.transformer_block",
        block=inkling(dense, width).block,
        ignore=["model.mtp.layers.[1-9]*"],
    )


def inkling2(c: BaseConfig, width: int, vocab: int, places: Sequence[int] = ()) -> WeightMap:
    """As published, and as transformers holds it. It takes an expert's width and the logits'.

    `places` has each stored block's place in the model, where looped blocks lie between them.
    """
    model: dict[str, Any] = {
        "embed": ["model.llm.embed", "model.embed_tokens"],
        "enter": ["model.llm.embed_norm", "model.embed_tokens.embed_norm"],
        "leave.mix.query": ["model.llm.attn_res.output_query", "model.final_input.query"],
        "norm": ["model.llm.norm", "model.norm"],
        "head": ["model.llm.unembed", Stored("lm_head", rows=vocab)],
    }
    for i, place in enumerate(places or range(c.num_hidden_layers)):
        model |= {
            f"blocks.{place}.{ours}": theirs for ours, theirs in _by_block(i, c.slides(i)).items()
        }
    bias = "self_attn.relative_position_bias"
    return WeightMap(
        model,
        blocks=["model.llm.layers.{i}", "model.layers.{i}"],
        block={
            "attn.{q,sinks,gate,o}": [
                "attn.{wq_du,attn_sink_proj,gate_attn,wo_ud}",
                "self_attn.{q_proj.linear,sink_proj,o_proj.gate_proj,o_proj.linear}",
            ],
            "attn.{k,v}.proj": ["attn.w{}_dv", "self_attn.{}_proj.linear"],
            "attn.{k,v}.taps": [
                Stored("attn.{}_sconv", weight=".weight_proj"),
                "self_attn.{}_proj.sconv.weight_proj",
            ],
            "attn.q_clip": ["attn.q_l2_clip", "self_attn.q_proj.norm"],
            "attn.{r,r_clip}": ["attn.{wr_du,rel_l2_clip}", bias + ".{linear,norm}"],
            "attn.bias": ["attn.rel_logits_proj", bias],
            "{attn,mlp}_conv": ["{}_sconv", "post_{attention,mlp}_convolution.conv1d"],
            "mlp_norm": ["mlp_norm", "post_attention_layernorm"],
            "mlp.router.{weight,selection_bias}": [
                "mlp.gate.{weight,bias}",
                "mlp.gate.{weight,e_score_correction_bias}",
            ],
            "mlp.{gate,up}": [
                _stack("mlp.experts.w13_weight", width),
                _stack("mlp.experts.gate_up_proj"),
            ],
            "mlp.down": [_stack("mlp.experts.w2_weight"), _stack("mlp.experts.down_proj")],
        },
        ignore=IGNORED,
    )


def _by_block(i: int, slides: bool) -> dict[str, Any]:
    """What lies outside Inkling 2's published block, or has a name that depends on its type."""
    queries, published, held = "model.llm.attn_res", f"model.llm.layers.{i}", f"model.layers.{i}"
    first, second = published + ".attn.{}_sconv", held + ".self_attn.{}_proj.sconv"
    names: dict[str, Any] = {
        "attn_input.query": [f"{queries}.attn_queries.{i - 1}", f"{held}.attention_input.query"],
        "mlp_input.query": [f"{queries}.mlp_queries.{i}", f"{held}.mlp_input.query"],
    }
    if slides:
        norms = [f"{published}.attn_norm", f"{held}.input_layernorm"]
        return names | {"attn_norms.0": norms, "attn.{k,v}.conv": [first, f"{second}.conv1d"]}
    return names | {
        "attn_norms.{0,1,2}": [
            published + ".{q,k,v}_input_norm",
            held + ".{q,k,v}_input_layernorm",
        ],
        "attn.{k,v}.conv": [
            Stored(first, weight=".static_w", transposed=True),
            Stored(second, weight=".static_weight", transposed=True),
        ],
    }
