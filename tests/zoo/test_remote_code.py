"""Families that transformers lacks. Each test saves an equivalent model in their format.

This goes the other way from the plugins' references, and shares nothing with them.
"""

import math

import pytest
import torch
from transformers import OlmoeConfig
from transformers.models.olmoe.modeling_olmoe import OlmoeSparseMoeBlock

import archzoo
from zoo import kit
from zoo.kit import LENGTH, PROMPT, SIZES

MHA = SIZES | {"num_key_value_heads": 4}
AHEAD = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]


def fused(reference, groups=1):
    """The model's tensors with q, k and v fused as `self_attn.qkv`, interleaved in groups."""
    tensors = reference.state_dict()
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace(".q_", f".{part}_")).chunk(groups) for part in "qkv"]
        rows = [part[group] for group in range(groups) for part in parts]
        tensors[name.replace(".q_proj.", ".qkv.")] = torch.cat(rows)
    return tensors


def test_internlm2(tmp_path):
    keys = SIZES | {"num_attention_heads": 8, "max_position_embeddings": 16, "rope_theta": 100}
    keys |= {"rope_scaling": {"factor": 2.0, "type": "dynamic"}}
    reference = kit.build("llama", **keys, attention_bias=True)
    names = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.qkv": "attention.wqkv",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    }
    config = keys | {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"]}
    kit.write(tmp_path, config, kit.renamed(fused(reference, groups=2), names))
    kit.assert_matches(tmp_path, reference)


def test_internlm3_with_biases_on_q_k_and_v_alone(tmp_path):
    keys = SIZES | {"head_dim": 16, "rms_norm_eps": 1e-5}
    reference = kit.build("qwen2", **keys)
    config = keys | {"model_type": "internlm3", "qkv_bias": True, "bias": False}
    kit.assert_matches(kit.write(tmp_path, config, reference.state_dict()), reference)


def qwen(folder, early=False, base=100.0, **keys):
    reference = kit.build("qwen2", **MHA, rope_theta=base)
    names = {
        "model.embed_tokens": "transformer.wte",
        "model.norm": "transformer.ln_f",
        "model.layers": "transformer.h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn.qkv": "attn.c_attn",
        "self_attn.o_proj": "attn.c_proj",
        "up_proj": "w1",
        "gate_proj": "w2",
        "down_proj": "c_proj",
    }
    sizes = {"n_embd": 64, "n_head": 4, "n_layer": 2, "ffn_hidden_size": 192, "vocab_size": 97}
    config = sizes if early else MHA | {"intermediate_size": 192}
    config |= {"model_type": "qwen", "architectures": ["QWenLMHeadModel"], "kv_channels": 16}
    config |= {"rotary_emb_base": 100, "use_flash_attn": "auto"} | keys
    kit.write(folder, config, kit.renamed(fused(reference), names))
    return reference


@pytest.mark.parametrize("early", [False, True])
def test_qwen_is_qwen2_up_to_its_trained_length(tmp_path, early):
    kit.assert_matches(tmp_path, qwen(tmp_path, early, seq_length=LENGTH))


@pytest.mark.parametrize("prompt, alpha", [(10, 1), (11, 3), (20, 3), (21, 7)])
def test_qwen_keeps_the_base_of_its_prompt_and_scales_late_queries(tmp_path, prompt, alpha):
    reference = qwen(tmp_path, base=100 * alpha ** (16 / 14), seq_length=10)
    logn = torch.tensor([max(1, math.log10(place)) for place in range(1, LENGTH + 1)])
    for layer in reference.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda _, __, q: q * logn[:, None])
    expected, tokens = kit.forward(reference, kit.ids()), kit.ids()
    with kit.load(tmp_path, max_batch_tokens=7) as model:
        kit.assert_close(model.logits([tokens[:prompt]])[0], expected[:prompt])
        # The first request fills the prefix cache with the same tokens under another base.
        kit.decoded(model, (tokens, 38 if alpha < 7 else 3))
        rows = kit.decoded(model, (tokens, 3), (tokens, prompt))[1]
        kit.assert_close(rows, expected[prompt - 1 : -1])


def chatglm(folder, rope, grouped=True, **keys):
    sizes = SIZES if grouped else MHA
    reference = kit.build("glm", **sizes, head_dim=16, rms_norm_eps=1e-5, **rope)
    names = {
        "model.embed_tokens": "transformer.embedding.word_embeddings",
        "model.norm": "transformer.encoder.final_layernorm",
        "model.layers": "transformer.encoder.layers",
        "lm_head": "transformer.output_layer",
        "self_attn.qkv": "self_attention.query_key_value",
        "self_attn.o_proj": "self_attention.dense",
        "gate_up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }
    tensors = kit.renamed(fused(reference, groups=1 if grouped else 4), names)
    config = {
        "model_type": "chatglm",
        "architectures": ["ChatGLMModel"],
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "apply_query_key_layer_scaling": True,
        "apply_residual_connection_post_layernorm": False,
        "ffn_hidden_size": 96,
        "hidden_size": 64,
        "kv_channels": 16,
        "multi_query_attention": grouped,
        "multi_query_group_num": 2,
        "num_attention_heads": 4,
        "num_layers": 2,
        "original_rope": True,
        "padded_vocab_size": 97,
        "post_layer_norm": True,
        "rmsnorm": True,
        "seq_length": 64,
    }
    tensors["transformer.rotary_pos_emb.inv_freq"] = torch.ones(4)
    kit.write(folder, config | keys, tensors)
    return kit.forward(reference, kit.ids())


@pytest.mark.parametrize("grouped", [True, False])
def test_chatglm(tmp_path, grouped):
    kit.assert_gives(tmp_path, chatglm(tmp_path, {}, grouped))


@pytest.mark.parametrize(
    "ratio, keys, scales",
    [
        (16, {"_name_or_path": "THUDM/chatglm2-6b-32k"}, "positions"),
        (50, {"_name_or_path": "THUDM/chatglm3-6b-32k"}, "base"),
        (16, {"_name_or_path": "/chatglm2/ChatGLM3-6B"}, "base"),
        (500, {"_name_or_path": "THUDM/glm-4-9b-chat"}, "base"),
        (16, {"_name_or_path": "runs/glm-2024", "seq_length": 32768}, "positions"),
        (50, {}, "base"),
        (4, {"rope_ratio_scales": "positions"}, "positions"),
        (16, {"_name_or_path": "chatglm2", "rope_ratio_scales": "base"}, "base"),
    ],
)
def test_both_meanings_of_rope_ratio(tmp_path, ratio, keys, scales):
    linear = {"rope_scaling": {"rope_type": "linear", "factor": float(ratio)}}
    rope = linear if scales == "positions" else {"rope_theta": 10000.0 * ratio}
    expected = chatglm(tmp_path, rope, rope_ratio=ratio, **keys)
    kit.assert_gives(tmp_path, expected)


def baichuan(folder, sizes, normalized, **keys):
    reference = kit.build("llama", **sizes | {"num_key_value_heads": None})
    config = {"model_type": "baichuan", "architectures": ["BaichuanForCausalLM"]} | sizes | keys
    kit.write(folder, config, kit.renamed(fused(reference), {"qkv": "W_pack"}))
    if normalized:
        reference.lm_head.weight /= reference.lm_head.weight.norm(dim=1, keepdim=True)
    return reference


@pytest.mark.parametrize(
    "vocabulary, normalized, keys",
    [
        (97, False, {"architectures": ["BaiChuanForCausalLM"]}),
        (125696, True, {"model_max_length": 64}),
        (97, True, {"z_loss_weight": 0}),
        (97, False, {"z_loss_weight": 0, "norm_head": False}),
    ],
)
def test_baichuan_7b(tmp_path, vocabulary, normalized, keys):
    sizes = MHA | {"vocab_size": vocabulary, "max_position_embeddings": 64}
    reference = baichuan(tmp_path, sizes, normalized, **keys)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


@pytest.mark.parametrize(
    "keys",
    [{"model_max_length": 64}, {"max_position_embeddings": 64, "position_embedding": "ALIBI"}],
)
def test_baichuan_13b_with_its_forty_heads(tmp_path, keys):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    sizes = SIZES | {"hidden_size": 160, "num_attention_heads": 40, "num_key_value_heads": 40}
    reference = baichuan(tmp_path, sizes, False, **keys)
    bias = build_alibi_tensor(torch.ones(1, LENGTH), 40, torch.float32)
    mask = bias.expand(40, LENGTH, LENGTH).masked_fill(AHEAD > 0, -torch.inf)[None]
    zeros = torch.zeros(1, LENGTH, dtype=torch.long)
    kit.assert_gives(
        tmp_path, kit.forward(reference, kit.ids(), attention_mask=mask, position_ids=zeros)
    )


@pytest.mark.parametrize("hidden, heads, alibi", [(4096, 32, False), (5120, 40, True)])
@pytest.mark.parametrize("length_key", ["max_position_embeddings", "model_max_length"])
def test_the_published_baichuan_sizes_settle_it_whatever_the_keys(hidden, heads, alibi, length_key):
    architecture = archzoo.architectures()["baichuan"]
    keys = {"hidden_size": hidden, "num_attention_heads": heads, length_key: 4096}
    attention = architecture.entry_class(architecture.config(**keys)).blocks[0].attn
    assert (attention.slopes is not None, attention.rotary is None) == (alibi, alibi)


@pytest.mark.parametrize("conversion", ["block_sparse_moe", "moe_block"])
def test_grok1_is_gemma2_with_olmoes_experts(tmp_path, conversion):
    reference = kit.build(
        "gemma2",
        **SIZES,
        head_dim=16,
        query_pre_attn_scalar=16,
        rms_norm_eps=1e-5,
        layer_types=["full_attention"] * 2,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=None,
    )
    experts = OlmoeConfig(
        **SIZES, num_experts=4, num_experts_per_tok=2, hidden_act="gelu_pytorch_tanh"
    )
    for layer in reference.model.layers:
        layer.mlp = OlmoeSparseMoeBlock(experts)
    tensors = kit.randomized(reference, gain_offset=1).state_dict()
    del tensors["lm_head.weight"]
    tensors |= {name: tensor + 1 for name, tensor in tensors.items() if "norm" in name}
    for layer in "model.layers.0.mlp.experts", "model.layers.1.mlp.experts":
        gate, up = tensors.pop(f"{layer}.gate_up_proj").chunk(2, 1)
        for part, stack in ("w1", gate), ("w3", up), ("w2", tensors.pop(f"{layer}.down_proj")):
            tensors |= {f"{layer}.{e}.{part}.weight": weight for e, weight in enumerate(stack)}
    names = {
        "input_layernorm": "pre_attn_norm",
        "post_attention_layernorm": "post_attn_norm",
        "pre_feedforward_layernorm": "pre_moe_norm",
        "post_feedforward_layernorm": "post_moe_norm",
        "mlp": conversion,
    }
    config = SIZES | {"architectures": ["Grok1ModelForCausalLM"], "max_attn_value": 2.0}
    config |= {"embedding_multiplier_scale": 8.0, "output_multiplier_scale": 0.5}
    if conversion == "moe_block":
        names |= {"self_attn": "attn", "norm.weight": "norm.scale"}
        names |= {".w1.": ".linear.", ".w3.": ".linear_v.", ".w2.": ".linear_1."}
        config |= {"model_type": "grok-1", "num_experts": 4, "attn_output_multiplier": 0.25}
    else:
        config |= {"model_type": "mixtral", "num_local_experts": 4, "head_dim": 16}
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    kit.write(tmp_path, config, kit.renamed(tensors, names))
    kit.assert_gives(tmp_path, 0.5 * kit.forward(reference, kit.ids()))


class GeGELU(torch.nn.Module):
    def forward(self, x):
        gate, up = x[..., ::2].clamp(max=1.5), x[..., 1::2].clamp(-1.5, 1.5)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def phi3small(folder, vocabulary=97, **keys):
    """GPT-NeoX has the same norms, biases and fused QKV; the gate and the mask are patched in."""
    sizes = MHA | {"vocab_size": vocabulary, "tie_word_embeddings": True}
    reference = kit.build(
        "gpt_neox", **sizes, rotary_pct=1.0, rotary_emb_base=100, use_parallel_residual=False
    )
    for layer in reference.gpt_neox.layers:
        layer.mlp.dense_h_to_4h, layer.mlp.act = torch.nn.Linear(64, 192), GeGELU()
        layer.attention.scaling = 3 / 16
    names = {
        "embed_in": "embed_tokens",
        "final_layer_norm": "final_layernorm",
        ".attention.": ".self_attn.",
        "dense_h_to_4h": "up_proj",
        "dense_4h_to_h": "down_proj",
    }
    tensors = kit.renamed(kit.randomized(reference).gpt_neox.state_dict(prefix="model."), names)
    config = sizes | {
        "model_type": "phi3small",
        "architectures": ["Phi3SmallForCausalLM"],
        "attention_bias": False,
        "blocksparse_block_size": 3,
        "blocksparse_num_local_blocks": 2,
        "blocksparse_vert_stride": 8,
        "ff_dim_multiplier": None,
        "ff_intermediate_size": 96,
        "gegelu_limit": 1.5,
        "hidden_act": "gegelu",
        "max_position_embeddings": 64,
        "mup_attn_multiplier": 3.0,
        "rope_embedding_base": 100,
    }
    kit.write(folder, config | keys, tensors)
    # Two local blocks, and each eighth: head 0 sees block 7, head 1 block 5, and so on.
    mask = torch.full((1, 4, LENGTH, LENGTH), -torch.inf)
    for head, far in enumerate([(7,), (5, 13), (3, 11), (1, 9)]):
        for query in range(LENGTH):
            blocks = {query // 3, query // 3 - 1, *far}
            mask[0, head, query, [key for key in range(query + 1) if key // 3 in blocks]] = 0
    reference.gpt_neox.embed_in.register_forward_hook(lambda _, __, rows: rows * 10)
    reference.gpt_neox.layers[0].attention.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": mask}), with_kwargs=True
    )
    return kit.forward(reference, kit.ids()) / 8


def test_phi3small_is_sparse_on_its_first_layer_and_dense_on_its_second(tmp_path):
    kit.assert_gives(tmp_path, phi3small(tmp_path))


@pytest.mark.parametrize("listed", [None, [3, 96]])
def test_phi3small_never_gives_an_unused_token(tmp_path, listed):
    if listed:
        expected, unused = phi3small(tmp_path, dummy_token_indices=listed), listed
    else:
        in_use = 100257, 100261, 100262, 100263, 100266  # the end of a text, three roles, an end
        unused = [token for token in range(100256, 100352) if token not in in_use]
        expected = phi3small(tmp_path, vocabulary=100352)
    expected[:, unused] = torch.finfo(torch.float32).min
    kit.assert_gives(tmp_path, expected)
    with kit.load(tmp_path) as model:
        [urged] = model.generate([kit.ids(PROMPT)], 4, logit_bias=dict.fromkeys(unused, 100))
    assert not set(urged.token_ids) & set(unused)
