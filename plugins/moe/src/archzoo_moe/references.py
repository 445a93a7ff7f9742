"""Grok-1 in plain torch, from the maths of xAI's release; and transformers' known faults."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo_conformance import KnownFault, Plain, Unsupported

Raw = Mapping[str, Any]
_UNSCALED = None, "default"


def native(config: Raw, tensors: Mapping[str, Tensor]) -> None:
    """transformers' own class, with `KNOWN_FAULTS`."""


def _published_base(config: Raw) -> Any:
    return (config.get("attn_config") or {}).get("rope_theta")


def _overlooks_base(config: Raw) -> bool:
    """Saving such a model writes the default beside the published base."""
    tables = config, config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    used = [table["rope_theta"] for table in tables if "rope_theta" in table]
    return used[-1:] in ([], [10000]) and _published_base(config) not in (None, 10000)


def _with_published_base(config: Raw) -> dict[str, Any]:
    base = {"rope_theta": _published_base(config)}
    tables = [name for name in ("rope_parameters", "rope_scaling") if config.get(name)]
    return {**config, **base, **{name: config[name] | base for name in tables}}


def _scales_without_head_dim(config: Raw) -> bool:
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return not config.get("head_dim") and table.get("rope_type", table.get("type")) not in _UNSCALED


def _with_head_dim(config: Raw) -> dict[str, Any]:
    size = config.get("hidden_size", 4096) // config.get("num_attention_heads", 32)
    return {**config, "head_dim": size}


KNOWN_FAULTS = [
    KnownFault(
        "dbrx",
        "it ignores attn_config.rope_theta and uses a RoPE base of 10000",
        versions=">=5",
        when=_overlooks_base,
        mend=_with_published_base,
    ),
    KnownFault(
        "dbrx",
        "it fails on the default attn_config.clip_qkv of null",
        versions=">=5",
        when=lambda c: (c.get("attn_config") or {}).get("clip_qkv") is None,
        mend=lambda c: {**c, "attn_config": (c.get("attn_config") or {}) | {"clip_qkv": 3e4}},
    ),
    KnownFault(
        "dbrx",
        "it fails without attn_config.rope_theta, though it does not use it",
        versions=">=5",
        when=lambda c: _published_base(c) is None,
        mend=lambda c: {**c, "attn_config": (c.get("attn_config") or {}) | {"rope_theta": 1e4}},
    ),
    KnownFault(
        "mixtral",
        "its RoPE scalings fail unless head_dim is given",
        versions=">=5",
        when=_scales_without_head_dim,
        mend=_with_head_dim,
    ),
]


class Grok1(Plain):
    def blocks(self) -> int:
        return int(self.config["num_hidden_layers"])

    def embed(self, ids: Tensor) -> Tensor:
        scale: float = self.config.get("embedding_multiplier_scale", 78.38367176906169)
        return self.weight("model.embed_tokens.weight")[ids] * scale

    def block(self, h: Tensor, index: int) -> Tensor:
        layer = f"model.layers.{index}"
        attended = self.attention(self.norm(h, f"{layer}.pre_attn_norm"), layer)
        h = h + self.norm(attended, f"{layer}.post_attn_norm")
        mixed = self.mlp(self.norm(h, f"{layer}.pre_moe_norm"), layer)
        return h + self.norm(mixed, f"{layer}.post_moe_norm")

    def head(self, h: Tensor) -> Tensor:
        tied = self.config.get("tie_word_embeddings", True)
        table = self.weight("model.embed_tokens.weight" if tied else "lm_head.weight")
        scale: float = self.config.get("output_multiplier_scale", 0.5773502691896257)
        return self.norm(h, "model.norm") @ table.T * scale

    def norm(self, x: Tensor, name: str) -> Tensor:
        gain = self.weight(f"{name}.scale" if self._has_scales else f"{name}.weight")
        power = x.float().square().mean(-1, keepdim=True)
        normed = x.float() * torch.rsqrt(power + self.config.get("rms_norm_eps", 1e-5))
        return (normed * gain).to(self.dtype)

    def attention(self, x: Tensor, layer: str) -> Tensor:
        c, name = self.config, f"{layer}.attn" if self._has_scales else f"{layer}.self_attn"
        heads = c["num_attention_heads"]
        size = c.get("head_dim") or c["hidden_size"] // heads
        q, k, v = (
            (x @ self.weight(f"{name}.{part}_proj.weight").T).unflatten(1, (-1, size))
            for part in "qkv"
        )
        sharing = heads // (c.get("num_key_value_heads", 8) or heads)
        k, v = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)
        scores = torch.einsum("ihd,jhd->hij", self._rope(q), self._rope(k)).float()
        scores = scores * (c.get("attn_output_multiplier") or size**-0.5)
        cap = c.get("attn_logit_softcapping", c.get("max_attn_value", 30.0))
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        shares = (cap * torch.tanh(scores / cap)).masked_fill(future, -torch.inf).softmax(-1)
        mixed = torch.einsum("hij,jhd->ihd", shares.to(self.dtype), v)
        return mixed.flatten(1) @ self.weight(f"{name}.o_proj.weight").T

    def mlp(self, x: Tensor, layer: str) -> Tensor:
        name, parts = f"{layer}.block_sparse_moe", ("w1", "w3", "w2")
        if self._has_scales:
            name, parts = f"{layer}.moe_block", ("linear", "linear_v", "linear_1")
        shares = (x @ self.weight(f"{name}.gate.weight").T).float().softmax(-1)
        best = shares.topk(self.config.get("num_experts_per_tok", 2))
        shares = torch.zeros_like(shares).scatter(1, best.indices, best.values).to(self.dtype)
        total = torch.zeros_like(x)
        for expert in range(shares.shape[1]):
            gate, up, down = (self.weight(f"{name}.experts.{expert}.{p}.weight") for p in parts)
            inner = F.gelu(x @ gate.T, approximate="tanh") * (x @ up.T)
            total += inner @ down.T * shares[:, expert, None]
        return total

    @property
    def _has_scales(self) -> bool:
        """Which conversion this is: one calls its norms' weights `scale`."""
        return "model.norm.scale" in self.tensors

    def _rope(self, x: Tensor) -> Tensor:
        """RoPE, with dimensions d and d + size / 2 of a head as one complex number."""
        table = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        if table.get("rope_type", table.get("type", "default")) != "default":
            raise Unsupported("Grok-1 has no rotary scaling")
        base = table.get("rope_theta", self.config.get("rope_theta", 10000.0))
        pairs = x.shape[-1] // 2
        angles = torch.arange(len(x))[:, None, None] * base ** (-torch.arange(pairs) / pairs)
        turned = torch.complex(*x.float().chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1).to(self.dtype)
