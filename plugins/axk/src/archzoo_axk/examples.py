"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

from archzoo_deepseek.examples import TINY

AXK1 = [
    TINY | {"num_key_value_heads": 4},
    TINY
    | {
        "num_key_value_heads": 4,
        "mlp_layer_types": ["sparse", "dense"],
        "rope_interleave": False,
        "attention_bias": True,
    },
]
