"""Tiny configs for conformance: 7B and 13B, in versions 1 and 2."""

TINY: dict[str, object] = {"vocab_size": 97, "intermediate_size": 96, "num_hidden_layers": 2}
ROTARY = TINY | {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 4096}
# Like the published 40, six heads are no power of two.
ALIBI = TINY | {"hidden_size": 96, "num_attention_heads": 6, "model_max_length": 4096}

BAICHUAN = [ROTARY, ROTARY | {"z_loss_weight": 0}, ALIBI, ALIBI | {"norm_head": True}]
