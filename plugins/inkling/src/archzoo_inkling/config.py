"""The keys that both generations of Inkling have."""

from typing import Literal, NamedTuple

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from archzoo import ByLayer, Config, key
from archzoo.layers import Heads


class AttentionSizes(NamedTuple):
    queries: Heads
    keys: Heads
    relative: Heads
    window: int | None
    extent: int
    """How far back the position bias reaches."""


class BaseConfig(Config):
    section = "text_config"

    vocab_size: int = 201024
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 8
    head_dim: int = 128
    swa_num_attention_heads: int
    swa_num_key_value_heads: int
    swa_head_dim: int = 128
    sliding_window_size: PositiveInt
    layer_types: ByLayer[Literal["hybrid", "hybrid_sliding"]] = None
    local_layer_ids: list[NonNegativeInt] | None = None
    d_rel: PositiveInt = 16
    rel_extent: PositiveInt = 1024
    log_scaling_n_floor: PositiveInt | None = None
    log_scaling_alpha: float = 0.1
    conv_kernel_size: int = key(4, "sconv_kernel_size")
    rms_norm_eps: float = 1e-6
    # Published configs state these; transformers assumes these values.
    q_bias: Literal[False] = False
    o_bias: Literal[False] = False
    use_sconv: Literal[True] = True
    use_embed_norm: Literal[True] = True
    use_gate_bias: Literal[True] = True
    norm_after_topk: Literal[True] = True
    gate_activation: Literal["sigmoid"] = "sigmoid"

    def slides(self, i: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[i] == "hybrid_sliding"
        return (i + 1) % 6 != 0 if self.local_layer_ids is None else i in self.local_layer_ids

    def attention_sizes(self, i: int) -> AttentionSizes:
        heads, kv_heads, size = self.num_attention_heads, self.num_key_value_heads, self.head_dim
        if window := self.sliding_window_size if self.slides(i) else None:
            heads, kv_heads = self.swa_num_attention_heads, self.swa_num_key_value_heads
            size = self.swa_head_dim
        runs = Heads(heads, size), Heads(kv_heads, size), Heads(heads, self.d_rel)
        return AttentionSizes(*runs, window, window or self.rel_extent)

    def log_scale(self, positions: Tensor) -> Tensor:
        """The factor on a query's scores, in a block without a window."""
        assert self.log_scaling_n_floor is not None
        length = (positions + 1).float() / self.log_scaling_n_floor
        return 1 + self.log_scaling_alpha * length.clamp(min=1).log()
