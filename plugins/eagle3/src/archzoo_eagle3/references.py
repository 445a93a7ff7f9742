"""EAGLE-3 in plain torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from archzoo_conformance import PlainDraft, Unsupported


class Eagle3(PlainDraft):
    def target_sizes(self) -> tuple[int, int]:
        width = self.config.get("target_hidden_size") or self._block["hidden_size"]
        return self._block["vocab_size"], width

    def extra_tensors(self) -> Mapping[str, Tensor]:
        kept = self._kept()
        return {"d2t": kept - torch.arange(len(kept))}

    def read(self, hidden_states: Sequence[Tensor]) -> Tensor:
        blocks = len(hidden_states) - 1
        layers = self.config.get("eagle_aux_hidden_state_layer_ids") or (2, blocks // 2, blocks - 3)
        if outputs := self.config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids"):
            layers = [layer + 1 for layer in outputs]
        parts = [hidden_states[layer] for layer in layers]
        if self._switch("fc_norm"):
            parts = [self._norm(part, f"fc_norm.{i}") for i, part in enumerate(parts)]
        x = torch.cat(parts, -1)
        if self._switch("norm_before_fc"):
            x = self._norm(x, "input_norm")
        return self._linear(x, "fc", False)

    def step(self, ids: Tensor, states: Tensor) -> Tensor:
        own = "embed_tokens.weight" in self.tensors
        embedded = (self.weight("embed_tokens.weight") if own else self.target_embedding)[ids]
        h = states
        for i in range(self._block["num_hidden_layers"]):
            x = self._norm(h if i else embedded, f"layers.{i}.input_layernorm")
            if i == 0:
                normed = self._norm(h, "layers.0.hidden_norm")
                x = torch.cat([x, normed], -1)
                h = normed if self._switch("norm_before_residual") else h
            h = h + self._attention(x, i)
            h = h + self._mlp(self._norm(h, f"layers.{i}.post_attention_layernorm"), i)
        return h

    def carry(self, h: Tensor) -> Tensor:
        return self._norm(h, "norm") if self._switch("norm_output") else h

    def head(self, h: Tensor) -> Tensor:
        own = self._linear(self._norm(h, "norm"), "lm_head", False).float()
        logits = own.new_full((len(h), self._block["vocab_size"]), -torch.inf)
        logits[:, self._kept()] = own * self.config.get("logit_scale", 1.0)
        return logits

    @property
    def _block(self) -> Mapping[str, Any]:
        return self.config.get("transformer_layer_config") or self.config

    def _switch(self, name: str) -> bool:
        return bool(self.config.get("eagle_config", {}).get(name, self.config.get(name, False)))

    def _kept(self) -> Tensor:
        """The target's ids that the draft has, spread over the vocabulary."""
        vocab: int = self._block["vocab_size"]
        count: int = self.config.get("draft_vocab_size") or vocab
        if count > vocab:
            raise Unsupported("a draft cannot have more tokens than its target")
        return torch.arange(count) * vocab // count

    def _linear(self, x: Tensor, name: str, biased: bool) -> Tensor:
        bias = self.weight(f"{name}.bias") if biased else None
        return F.linear(x, self.weight(f"{name}.weight"), bias)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        normed = F.rms_norm(x.float(), x.shape[-1:], eps=self._block.get("rms_norm_eps", 1e-6))
        return normed.to(self.dtype) * self.weight(f"{name}.weight")

    def _mlp(self, x: Tensor, i: int) -> Tensor:
        name, biased = f"layers.{i}.mlp", self._block.get("mlp_bias", False)
        gate, up = (self._linear(x, f"{name}.{part}_proj", biased) for part in ("gate", "up"))
        inner = ACT2FN[self._block.get("hidden_act", "silu")](gate) * up
        return self._linear(inner, f"{name}.down_proj", biased)

    def _attention(self, x: Tensor, i: int) -> Tensor:
        c, name = self._block, f"layers.{i}.self_attn"
        heads, biased = c["num_attention_heads"], c.get("attention_bias", False)
        size = c.get("head_dim") or c["hidden_size"] // heads
        kv_heads = c.get("num_key_value_heads") or heads
        q, k, v = (
            self._linear(x, f"{name}.{part}_proj", biased).view(len(x), count, size)
            for part, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        )
        flat_qwen = c is self.config and "Eagle3Qwen3ForCausalLM" in c["architectures"]
        if flat_qwen or (c is not self.config and c["model_type"] == "qwen3"):
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        k, v = (t.repeat_interleave(heads // kv_heads, 1) for t in (self._rope(k), v))
        scores = torch.einsum("ihd,jhd->hij", self._rope(q), k).float() * size**-0.5
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        shares = scores.masked_fill(future, -torch.inf).softmax(-1).to(self.dtype)
        mixed = torch.einsum("hij,jhd->ihd", shares, v).flatten(1)
        return self._linear(mixed, f"{name}.o_proj", biased)

    def _rope(self, x: Tensor) -> Tensor:
        """RoPE, with dimensions d and d + size / 2 of a head as one complex number."""
        if self._block.get("rope_scaling") or self._block.get("rope_parameters"):
            raise Unsupported("this reference has only rope_theta")
        pairs = x.shape[-1] // 2
        rates = self._block.get("rope_theta", 10000.0) ** (-torch.arange(pairs) / pairs)
        angles = torch.arange(len(x))[:, None, None] * rates
        rotated = torch.complex(*x.float().chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([rotated.real, rotated.imag], -1).to(self.dtype)
