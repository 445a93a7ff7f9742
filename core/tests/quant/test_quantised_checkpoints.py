"""Each stored format, against its own library's dequantised weights and transformers' logits."""

import json
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import archzoo
import quantised_models as write
from archzoo import ArchzooError, ArchzooWarning
from archzoo.kernels.specs import Packed
from archzoo.layers.module import held_bytes
from archzoo.quant.formats.detect import stated_format
from tiny_models import assert_logits_match, edit_json, editing_weights

Q = "model.layers.0.self_attn.q_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def check(folder, reference, dequantised=None):
    """`dequantised` is what the warning must name; without it there must be no warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = archzoo.load(folder, "cpu")
    told = [str(w.message) for w in caught if w.category is ArchzooWarning]
    module = model._engine.runner.model
    if dequantised is None:
        assert not told and isinstance(module.blocks[0].attn.qkv.weight, Packed)
    else:
        assert len(told) == 1 and dequantised in told[0] and " MB in float32" in told[0]
    for name, weight in reference.state_dict().items():
        if ".experts." not in name and ".gate." not in name and name != "lm_head.weight":
            torch.testing.assert_close(model.get_weight(name), weight, rtol=3e-7, atol=0)
    assert_logits_match(model, reference)
    return module


def refused(folder, pattern, **options):
    with pytest.raises(ArchzooError, match=pattern):
        archzoo.load(folder, "cpu", **options)


def fp8(block, scale_name="weight_scale_inv", shape=None, **beside):
    def pack(_, weight):
        rows, columns = (size or whole for size, whole in zip(block, weight.shape, strict=True))
        tiles = [part.split(columns, 1) for part in weight.split(rows)]
        scales = torch.tensor([[tile.abs().max() / 448 for tile in row] for row in tiles])
        each = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
        codes = (weight / each).to(torch.float8_e4m3fn)
        scales = scales if shape is None else scales.view(shape)
        others = {name: torch.tensor(value) for name, value in beside.items()}
        return {"weight": codes, scale_name: scales, **others}, codes.float() * each

    return pack


@pytest.mark.parametrize(
    ("config", "pack"),
    [
        ({"activation_scheme": "static"}, fp8((0, 0), "weight_scale", [1], input_scale=0.1)),
        ({"activation_scheme": "static"}, fp8((0, 0), shape=[], activation_scale=0.1)),
        ({"quant_method": "fbgemm_fp8"}, fp8((1, 0), "weight_scale")),
        ({"weight_block_size": [48, 32]}, fp8((48, 32), "scale")),
        ({"weight_block_size": [16, 96]}, fp8((16, 96))),
        (
            {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
            fp8((1, 0), "weight_scale", [-1]),
        ),
    ],
    ids=["tensor", "mistral", "channel", "ragged block", "wide block", "modelopt"],
)
def test_fp8(tmp_path, config, pack):
    write.save(tmp_path, intermediate_size=160)
    reference = write.requantise(tmp_path, FP8 | config, pack)
    check(tmp_path, reference)


@pytest.mark.parametrize("block", [None, [32, 32]])
def test_fp8_as_transformers_dequantises_it(tmp_path, block):
    write.save(tmp_path)
    pack = fp8(block) if block else fp8((0, 0), shape=[])
    write.requantise(tmp_path, FP8 | {"weight_block_size": block}, pack)
    check(tmp_path, write.from_pretrained(tmp_path))


def dividing(block, shape=None):
    """As GPTQModel stores FP8: the weight is the codes over `weight_scale_inv`."""

    def pack(module, weight):
        tensors, values = fp8(block, shape=shape)(module, weight)
        return tensors | {"weight_scale_inv": 1 / tensors["weight_scale_inv"]}, values

    return pack


@pytest.mark.parametrize(
    ("method", "size", "pack", "model_type"),
    [
        ("tensor", None, dividing((0, 0), []), "llama"),
        ("row", None, dividing((1, 0), [-1]), "llama"),
        ("row", None, dividing((1, 0), [-1]), "gpt2"),
        ("block", [16, 32], dividing((16, 32)), "llama"),
        ("row", None, dividing((32, 64)), "llama"),
    ],
    ids=["tensor", "row", "stored transposed", "block", "overridden block"],
)
def test_gptqmodels_fp8_scales_divide(tmp_path, method, size, pack, model_type):
    config = {"quant_method": "fp8", "bits": 8, "format": "float8_e4m3fn", "group_size": -1}
    config |= {"weight_scale_method": method, "weight_block_size": size}
    config |= {"weight_scale_semantics": "inverse"}
    write.save(tmp_path, model_type=model_type, num_hidden_layers=1)
    check(tmp_path, write.requantise(tmp_path, config, pack, model_type))


def test_modelopt_with_its_own_config_file(tmp_path):
    write.save(tmp_path)
    reference = write.requantise(tmp_path, None, fp8((0, 0), "weight_scale", [], input_scale=1.0))
    refused(tmp_path, "quantised tensors that no quantization_config")
    edit_json(tmp_path / "hf_quant_config.json", quantization={"quant_algo": "FP8"})
    check(tmp_path, reference)
    edit_json(tmp_path / "hf_quant_config.json", quantization={"quant_algo": "NVFP4_AWQ"})
    refused(tmp_path, "NVFP4_AWQ")


def test_fp8_experts_in_one_stack(tmp_path):
    reference = write.save(tmp_path, model_type="mixtral")
    reference.save_pretrained(tmp_path, save_original_format=False)
    with editing_weights(tmp_path) as stored:
        for name, stack in reference.state_dict().items():
            if stack.ndim == 3:
                tensors, values = zip(*(fp8((32, 32))(name, w) for w in stack), strict=True)
                stack.copy_(torch.stack(values))
                stored[name] = torch.stack([own["weight"] for own in tensors])
                stored[f"{name}_scale_inv"] = torch.stack([t["weight_scale_inv"] for t in tensors])
    edit_json(tmp_path / "config.json", quantization_config=FP8 | {"weight_block_size": [32, 32]})
    with archzoo.load(tmp_path, "cpu") as model:
        assert isinstance(model._engine.runner.model.blocks[1].mlp.gate_up.weight, Packed)
        assert_logits_match(model, reference)


def test_fp8_of_a_module_stored_transposed(tmp_path):
    write.save(tmp_path, model_type="gpt2")
    reference = write.requantise(tmp_path, FP8, fp8((0, 0), shape=[]))
    check(tmp_path, reference)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"symmetric": True},
        {"symmetric": True, "version": 2},
        {"version": 2, "group": -1},
        {"shuffle": 1},
        {"bits": 2},
        {"bits": 3},
        {"bits": 8},
        {"bits": 8, "symmetric": True},
    ],
    ids=str,
)
def test_gptq(tmp_path, options):
    write.save(tmp_path)
    config = GPTQ | {"bits": options.get("bits", 4), "group_size": options.get("group", 32)}
    config |= {"checkpoint_format": "gptq_v2"} if "version" in options else {}
    reference = write.requantise(tmp_path, config, lambda _, w: write.gptq(w, **options))
    weight = check(tmp_path, reference).blocks[0].mlp.down.weight
    assert (weight.zeros is None) == ("symmetric" in options)
    assert (weight.order is None) == ("shuffle" not in options)


def in_words(fields, bits):
    """Each row as one Python integer, lowest bits first, cut into unsigned 32-bit words."""
    rows = [sum(field << bits * i for i, field in enumerate(row)) for row in fields.tolist()]
    starts = range(0, fields.shape[1] * bits, 32)
    return torch.tensor([[row >> start & 0xFFFFFFFF for start in starts] for row in rows])


@pytest.mark.parametrize(
    ("bits", "writer"), [(2, "5.0.0"), (4, "7.3.4"), (8, "7.3.4"), (3, "7.3.4"), (3, "5.8.0")]
)
def test_gptq_v1_with_zero_points_of_0(tmp_path, bits, writer):
    """GPTQModel makes version 1 by subtracting from whole words, but at 3 bits since 6.1."""
    generator = torch.Generator().manual_seed(0)

    def pack(_, weight):
        codes = torch.randint(1 << bits, weight.T.shape, generator=generator)
        zeros = torch.randint(1 << bits, codes[::32].shape, generator=generator)
        zeros *= torch.rand(zeros.shape, generator=generator) < 0.7
        scales = torch.full(zeros.shape, 2.0 ** -(bits + 2))
        if bits != 3:
            qzeros = in_words(zeros, bits) - in_words(torch.ones_like(zeros), bits)
        elif writer == "7.3.4":
            qzeros = in_words((zeros - 1) % 8, bits)
        else:
            words = [int((pattern * 11)[:32], 2) for pattern in ("001", "100", "010")]
            qzeros = in_words(zeros, bits) - torch.tensor(words).repeat(len(weight) // 32)
        tensors = {"qweight": in_words(codes.T, bits).T.int(), "qzeros": qzeros.int()}
        values = (codes - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)
        return tensors | {"scales": scales.half()}, values.T

    write.save(tmp_path, num_hidden_layers=1)
    config = GPTQ | {"bits": bits, "sym": False, "meta": {"quantizer": [f"gptqmodel:{writer}"]}}
    check(tmp_path, write.requantise(tmp_path, config, pack))


@pytest.mark.parametrize(("stored", "stated"), [(1, "gptq_v2"), (2, "gptq")])
def test_symmetric_gptq_whose_config_names_the_other_version(tmp_path, stored, stated):
    def pack(_, weight):
        return write.gptq(weight, symmetric=True, version=stored)

    write.save(tmp_path, num_hidden_layers=1)
    check(tmp_path, write.requantise(tmp_path, GPTQ | {"sym": True, "format": stated}, pack))


@pytest.mark.parametrize(
    ("packing", "pack"),
    [
        ("auto_round:auto_gptq", write.gptq),
        ("auto_round", partial(write.gptq, version=2)),
        ("auto_round:auto_awq", write.awq),
    ],
    ids=["gptq", "gptq_v2", "awq"],
)
def test_auto_round_with_overrides(tmp_path, packing, pack):
    def packed(module, weight):
        return pack(weight, group=64 if "down" in module or "0.self_attn.o" in module else 32)

    keys = "model.layers.0.self_attn.o_proj", r"0\.mlp\.down.*", "1.mlp.down_proj"
    wider = {".*gate.*": {"bits": 16}} | {key: {"group_size": 64} for key in keys}
    config = GPTQ | {"quant_method": "auto-round", "packing_format": packing, "sym": False}
    write.save(tmp_path)
    check(tmp_path, write.requantise(tmp_path, config | {"extra_config": wider}, packed))


def test_symmetric_awq_with_overrides(tmp_path):
    def pack(module, weight):
        return write.awq(weight, 64 if "down_proj" in module else 32, symmetric=True)

    write.save(tmp_path, num_hidden_layers=1)
    config = AWQ | {"zero_point": False, "sym": True, "dynamic": {".*down": {"group_size": 64}}}
    check(tmp_path, write.requantise(tmp_path, config, pack))


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_neox", "gpt2", "phi3"])
@pytest.mark.parametrize(
    ("config", "pack"), [(GPTQ, write.gptq), (AWQ, write.awq)], ids=["gptq", "awq"]
)
def test_experts_and_fused_grouped_and_transposed_layouts(tmp_path, model_type, config, pack):
    write.save(tmp_path, model_type=model_type, num_hidden_layers=1)
    check(tmp_path, write.requantise(tmp_path, config, lambda _, w: pack(w), model_type))


def test_gptq_overrides_a_quantised_head_spare_biases_and_its_own_config_file(tmp_path):
    def pack(module, weight):
        tensors, values = write.gptq(weight, *((8, 64) if "1.mlp" in module else ()))
        return tensors | {"bias": torch.zeros(len(weight))}, values

    write.save(tmp_path)
    reference = write.requantise(tmp_path, None, pack, skip=["embed", "o_proj"])
    dynamic = {r"-:.*o_proj": {}, r"+:model\.layers\.1\.mlp": {"bits": 8, "group_size": 64}}
    edit_json(tmp_path / "quantize_config.json", bits=4, group_size=32, dynamic=dynamic)
    module = check(tmp_path, reference)
    assert [block.mlp.down.weight.bits for block in module.blocks] == [4, 8]
    assert isinstance(module.head.weight, Packed)
    with editing_weights(tmp_path) as stored:
        stored[f"{Q}.bias"][3] = 0.5
    refused(tmp_path, f"nothing uses: {Q}.bias")


@pytest.mark.parametrize(
    ("config", "pack", "skip"),
    [
        (GPTQ | {"group_size": 16}, lambda _, w: write.gptq(w, group=16), []),
        (GPTQ, lambda name, w: write.gptq(w, shuffle=int("k_proj" in name)), []),
        (AWQ, lambda _, w: write.awq(w), ["v_proj"]),
    ],
    ids=["small groups", "parts in different orders", "one part left out"],
)
def test_what_no_kernel_reads_is_dequantised_with_its_cost(tmp_path, config, pack, skip):
    write.save(tmp_path)
    reference = write.requantise(tmp_path, config, pack, skip=["head", "embed", *skip])
    check(tmp_path, reference, dequantised=Q)


def group(targets="Linear", inputs=None, **weights):
    return {"targets": [targets], "weights": weights, "input_activations": inputs}


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}


@pytest.mark.parametrize(
    "groups",
    [
        [group(**INT4)],
        [group(**INT4, symmetric=False)],
        [group(num_bits=8, strategy="channel", symmetric=False)],
        [group(strategy="channel", inputs={"strategy": "token", "dynamic": True})],
        [group(type="float", strategy="tensor", inputs={"type": "float", "strategy": "tensor"})],
        [group(type="float", strategy="block", block_structure=[32, 32])],
        [group(**INT4), group("re:.*down_proj", type="float", strategy="channel")],
    ],
    ids=["W4", "W4 asymmetric", "W8 asymmetric", "W8A8", "FP8 static", "FP8 block", "mixed"],
)
def test_compressed_tensors(tmp_path, groups):
    check(tmp_path, write.compressed(tmp_path, groups, ["lm_head", "re:.*1.self_attn.o_proj"]))


def test_a_packed_embedding_serves_a_tied_head_and_memory_stays_near_the_file(tmp_path):
    groups = [group(**INT4, symmetric=False), group("Embedding", **INT4)]
    reference = write.compressed(tmp_path, groups, [], tie_word_embeddings=False)
    module = check(tmp_path, reference)
    with editing_weights(tmp_path) as stored:
        assert held_bytes(module) < 1.05 * sum(tensor.nbytes for tensor in stored.values())
        for name in [name for name in stored if name.startswith("lm_head")]:
            del stored[name]
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    reference.lm_head.weight = reference.model.embed_tokens.weight
    module = check(tmp_path, reference)
    assert isinstance(module.head.weight, Packed) and module.head.weight is module.embed.weight


@pytest.mark.parametrize(
    ("options", "model_type"),
    [
        ({"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, "llama"),
        ({"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"}, "gpt2"),
    ],
)
def test_bitsandbytes_4_bit(tmp_path, options, model_type):
    options = options | {"load_in_4bit": True}
    reference = write.bitsandbytes(tmp_path, options, model_type=model_type, intermediate_size=352)
    check(tmp_path, reference, dequantised=".0.")


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_bitsandbytes_8_bit(tmp_path, model_type):
    check(tmp_path, write.bitsandbytes(tmp_path, {"load_in_8bit": True}, model_type=model_type))


CT = {"quant_method": "compressed-tensors"}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "aqlm"}, "aqlm"),
        ({"bits": 4, "group_size": 64}, "quant_method=None"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"bits": 5}, "bits=5"),
        (GPTQ | {"format": "gptq_p"}, "gptq_p"),
        (GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "differ"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"adapter": {"name": "lora", "path": "eora"}}, "adapter"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:fake"}, "auto_round:fake"),
        (AWQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (FP8 | {"expert_dtype": "fp6"}, "expert_dtype"),
        (FP8 | {"weight_scale_semantics": "direct"}, "weight_scale_semantics"),
        (FP8 | {"weight_scale_method": "row", "format": "float8_e5m2"}, "e5m2"),
        (CT | {"config_groups": {"a": group(sub_block_structure=[1, 16])}}, "sub_block"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "INT8_SQ"}, "INT8_SQ"),
        (CT | {"format": "mxfp6-pack-quantized"}, "mxfp6"),
        (CT | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (CT | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (CT | {"config_groups": {"a": group(type="float", num_bits=4)}}, "must be NVFP4"),
        (CT | {"config_groups": {"a": group(type="float", num_bits=6)}}, "FP8 or FP4"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {Q: {"quant_algo": "W4A8_AWQ"}}},
            "W4A8_AWQ",
        ),
    ],
)
def test_other_schemes_are_refused_by_name(folder, config, name):
    edit_json(folder / "config.json", quantization_config=config)
    refused(folder, name)


def test_damaged_or_contradictory_checkpoints_are_refused(tmp_path):
    write.save(tmp_path, num_hidden_layers=1)
    write.requantise(tmp_path, GPTQ, lambda _, w: write.gptq(w))
    refused(tmp_path, "quantised already", quantize="int8")
    for changes, pattern in [
        ({"group_size": 64}, r"scales is \[4, 64\].*call for \[2, 64\]"),
        ({"bits": 8}, "qweight is"),
        ({"dynamic": {"(": {}}}, "pattern"),
        ({"quant_method": "awq"}, "scales is"),
    ]:
        edit_json(tmp_path / "config.json", quantization_config=GPTQ | changes)
        refused(tmp_path, pattern)
    edit_json(tmp_path / "config.json", quantization_config=GPTQ | {"desc_act": True})
    with editing_weights(tmp_path) as stored:
        stored[f"{Q}.g_idx"][5] = 2
    refused(tmp_path, "groups that have no scale")
    for suffix in "g_idx", "qzeros":
        with editing_weights(tmp_path) as stored:
            del stored[f"{Q}.{suffix}"]
        refused(tmp_path, f"lacks {Q}.{suffix}")


def test_an_fp8_weight_is_never_read_without_a_scale_that_fits(tmp_path):
    write.save(tmp_path)
    write.requantise(tmp_path, FP8, fp8((32, 32)))
    refused(tmp_path, "does not fit a weight")
    edit_json(tmp_path / "config.json", quantization_config=FP8 | {"weight_block_size": [32, 32]})
    with editing_weights(tmp_path) as stored:
        del stored[f"{Q}.weight_scale_inv"]
    refused(tmp_path, rf"{Q}.weight \(F8_E4M3\)")


def test_scales_by_column_are_not_taken_for_scales_by_row(tmp_path):
    write.save(tmp_path)
    write.requantise(tmp_path, FP8, fp8((0, 1)), skip=["head", "embed", "mlp", "k_proj", "v_proj"])
    refused(tmp_path, r"is \[1, 64\], which does not fit")


KEYS = "bits group_size version dynamic format config_groups targets weights strategy quantization"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.sampled_from(["", "gemm", "group", "1x"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.sampled_from(["fp8", "gptq", "awq", "modelopt", CT["quant_method"], 3]), VALUES)
def test_any_config_is_read_or_refused(method, value):
    config = json.loads(json.dumps(value))
    config = config | {"quant_method": method} if isinstance(config, dict) else config
    try:
        found = stated_format({"quantization_config": config}, None)
    except ArchzooError as error:
        assert "quantization_config" in str(error)
    else:
        assert (found is None) == (not config)
