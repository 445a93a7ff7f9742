"""What the plugin is checked against. Only `archzoo check` imports this."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
_SHARED = *_SIZES, "num_attention_heads", "num_key_value_heads", "hidden_act", "tie_word_embeddings"
_ROPE = "rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings"


def twin(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    """StableLM has the same blocks, once RoPE turns all of each head."""
    shared = {key: config[key] for key in (*_SHARED, *_ROPE) if key in config}
    own = {"layer_norm_eps": config.get("rms_norm_eps", 1e-5), "partial_rotary_factor": 1.0}
    return Twin({"model_type": "stablelm", **shared, **own}, tensors)
