"""Nemotron-H: each block is one sub-layer, of Mamba-2, attention without RoPE, an MLP or an MoE."""

from archzoo import Architecture, CausalLM, Module, Mtp, MtpLM, Stored, Stream, WeightMap
from archzoo.layers import (
    MLP,
    Attention,
    ColumnLinear,
    Embedding,
    Experts,
    Head,
    Heads,
    RMSNorm,
    RowLinear,
    SigmoidRouter,
)
from archzoo_nemotron import examples
from archzoo_nemotron.config import Kind, NemotronHConfig
from archzoo_nemotron.mamba2 import Mamba2, mamba2_weights


class NemotronHMoE(Module):
    """Ungated experts, which may work in a narrower latent space, beside a shared one."""

    def __init__(self, c: NemotronHConfig) -> None:
        super().__init__()
        d, latent, act, bias = c.hidden_size, c.moe_latent_size, c.mlp_hidden_act, c.mlp_bias
        router = SigmoidRouter(
            d,
            c.n_routed_experts,
            c.num_experts_per_tok,
            groups=c.n_group,
            top_groups=c.topk_group,
            normalize=c.norm_topk_prob,
            scale=c.routed_scaling_factor,
        )
        self.experts = Experts(latent or d, c.moe_intermediate_size, router, act=act, gated=False)
        width = c.moe_shared_expert_intermediate_size or c.intermediate_size
        self.shared = MLP(d, width, act=act, bias=bias)
        self.has_latent = latent is not None
        if latent is not None:
            # As one head, since every rank's experts read all of it.
            self.to_latent = ColumnLinear(d, latent, bias=bias, heads=[Heads(1, latent)])
            self.from_latent = RowLinear(latent, d, bias=bias)

    def forward(self, x: Stream) -> Stream:
        if not self.has_latent:
            return self.experts(x) + self.shared(x)
        return self.from_latent(self.experts(self.to_latent(x), route=x)) + self.shared(x)


def mixer(c: NemotronHConfig, kind: Kind) -> Module:
    d = c.hidden_size
    if kind == "moe":
        return NemotronHMoE(c)
    if kind == "mlp":
        return MLP(d, c.intermediate_size, act=c.mlp_hidden_act, bias=c.mlp_bias)
    if kind in ("attention", "full_attention"):
        heads = c.num_attention_heads
        return Attention(d, heads, kv_heads=c.num_key_value_heads, head_dim=c.head_dim)
    return Mamba2(
        d,
        c.mamba_num_heads,
        head_dim=c.mamba_head_dim,
        state_size=c.ssm_state_size,
        groups=c.n_groups,
        taps=c.conv_kernel,
        act=c.mamba_hidden_act,
        eps=c.layer_norm_epsilon,
        limit=c.time_step_limit,
        bias=c.use_bias,
        conv_bias=c.use_conv_bias,
    )


class NemotronHBlock(Module):
    def __init__(self, c: NemotronHConfig, kind: Kind) -> None:
        super().__init__()
        self.norm = RMSNorm(c.hidden_size, c.layer_norm_epsilon)
        self.mixer = mixer(c, kind)

    def forward(self, h: Stream) -> Stream:
        return h + self.mixer(self.norm(h))


class NemotronHForCausalLM(CausalLM):
    def __init__(self, c: NemotronHConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[NemotronHBlock(c, kind) for kind in c.kinds()],
            norm=RMSNorm(c.hidden_size, c.layer_norm_epsilon),
            head=Head(c.hidden_size, c.vocab_size),
        )


class NemotronHMtp(MtpLM):
    def __init__(self, c: NemotronHConfig) -> None:
        super().__init__(
            vocab=c.vocab_size,
            hidden=c.hidden_size,
            blocks=[NemotronHBlock(c, kind) for kind in c.mtp_kinds()],
            norm=lambda: RMSNorm(c.hidden_size, c.layer_norm_epsilon),
        )


# As published; as transformers holds it, with experts stacked or not; and inside NeMo's SpeechLM.
_BODIES = "backbone", "model", "model", "llm.model"
_EACH, _STACKED = "mixer.experts.{e}.{}_proj", Stored("mixer.experts.{}_proj", weight="")
WEIGHTS = WeightMap(
    {
        "embed": [*(f"{body}.embeddings" for body in _BODIES[:3]), "llm.model.embed_tokens"],
        "norm": [*(f"{body}.norm_f" for body in _BODIES[:3]), "llm.model.norm"],
        "head": ["lm_head", "lm_head", "lm_head", "llm.lm_head"],
    },
    blocks=[f"{body}.layers.{{i}}" for body in _BODIES],
    block={
        "norm": "norm",
        **mamba2_weights("mixer", "mixer"),
        "mixer.ssm": ["mixer", "mixer", "mixer", "mixer._fp32_params"],
        "mixer.{q,k,v,o,up,down}": "mixer.{}_proj",
        "mixer.experts.router.weight": "mixer.gate.weight",
        "mixer.experts.router.selection_bias": "mixer.gate.e_score_correction_bias",
        "mixer.experts.{up,down}": [_EACH, _STACKED, _EACH],
        "mixer.shared.{up,down}": "mixer.shared_experts.{}_proj",
        "mixer.{to,from}_latent": "mixer.{fc1,fc2}_latent_proj",
    },
    ignore=[
        *("mtp.*", "mlp1.*", "vision_*", "sound_*", "audio_tower.*", "embed_audio.*"),
        *("perception.*", "ctc_timestamp.*", "model.audio_tower.*", "*word_timestamp_*"),
    ],
)


def mtp_weights(c: NemotronHConfig) -> WeightMap:
    names = {"{embed_norm,state_norm,proj}": "mtp.layers.0.{enorm,hnorm,eh_proj}"}
    names["norm"] = f"mtp.layers.{len(c.mtp_kinds()) - 1}.final_layernorm"
    return WeightMap(names, blocks="mtp.layers.{i}", block=WEIGHTS.block)


_OMNI = "NemotronH_Nano_Omni_Reasoning_V3"
NEMOTRON_H = Architecture(
    entry_class=NemotronHForCausalLM,
    config=NemotronHConfig,
    weights=WEIGHTS,
    model_type="nemotron_h",
    model_types=["nemotron_h_omni", _OMNI, "nemo_speechlm"],
    class_names=[
        _OMNI,
        "NemotronH_Omni_Reasoning_V3",
        "Nemotron3_5TranscribeForConditionalGeneration",
    ],
    examples=examples.NEMOTRON_H,
    mtp=Mtp(
        entry_class=NemotronHMtp, weights=mtp_weights, reference="archzoo_nemotron.references:mtp"
    ),
)
