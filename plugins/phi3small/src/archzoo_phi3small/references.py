"""Phi-3-small in plain torch, from the maths of its release."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo_conformance import Plain

_SPECIAL_TOKENS_START = 100256
_SPECIAL_TOKENS_IN_USE = (100257, 100261, 100262, 100263, 100266)


class Phi3Small(Plain):
    def blocks(self) -> int:
        return int(self.config["num_hidden_layers"])

    def embed(self, ids: Tensor) -> Tensor:
        scale: float = self.config.get("mup_embedding_multiplier", 10.0) or 1.0
        sizes = self.config["vocab_size"], self.config["hidden_size"]
        return self.weight("model.embed_tokens.weight").view(sizes)[ids] * scale

    def block(self, h: Tensor, index: int) -> Tensor:
        layer = f"model.layers.{index}"
        h = h + self.attention(self.norm(h, f"{layer}.input_layernorm"), index)
        return h + self.mlp(self.norm(h, f"{layer}.post_attention_layernorm"), index)

    def head(self, h: Tensor) -> Tensor:
        c = self.config
        name = "model.embed_tokens" if c.get("tie_word_embeddings", True) else "lm_head"
        logits = (self.norm(h, "model.final_layernorm") @ self.weight(f"{name}.weight").T).float()
        logits /= c.get("mup_width_multiplier", 8.0) or 1.0
        special = range(_SPECIAL_TOKENS_START, min(c["vocab_size"], 100352))
        unused = [token for token in special if token not in _SPECIAL_TOKENS_IN_USE]
        logits[:, c.get("dummy_token_indices", unused)] = torch.finfo(torch.float32).min
        return logits

    def norm(self, x: Tensor, name: str) -> Tensor:
        gain, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return F.layer_norm(x, gain.shape, gain, bias, self.config.get("layer_norm_epsilon", 1e-5))

    def attention(self, x: Tensor, index: int) -> Tensor:
        c, name = self.config, f"model.layers.{index}.self_attn"
        size, groups = c["hidden_size"] // c["num_attention_heads"], c.get("num_key_value_heads", 8)
        # A group holds its query heads, then its key head, then its value head.
        packed = self._linear(x, f"{name}.query_key_value").unflatten(1, (groups, -1, size))
        q, k, v = self._rope(packed[:, :, :-2]), self._rope(packed[:, :, -2:-1]), packed[:, :, -1]
        scores = torch.einsum("igqd,jgd->gqij", q, k[:, :, 0]).float()
        if c.get("mup_use_scaling", True):
            scores *= c.get("mup_attn_multiplier", 1.0) / size
        else:
            scores /= math.sqrt(size)
        visible = [self._visible(len(x), index, head) for head in range(c["num_attention_heads"])]
        scores = scores.masked_fill(~torch.stack(visible).view(scores.shape), -torch.inf)
        mixed = torch.einsum("gqij,jgd->igqd", scores.softmax(-1).to(self.dtype), v)
        return self._linear(mixed.flatten(1), f"{name}.dense")

    def mlp(self, x: Tensor, index: int) -> Tensor:
        both = self._linear(x, f"model.layers.{index}.mlp.up_proj")
        gate, up = both[:, 0::2], both[:, 1::2]
        if (limit := self.config.get("gegelu_limit", 20.0)) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        inner = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        return self._linear(inner, f"model.layers.{index}.mlp.down_proj")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"))

    def _visible(self, tokens: int, index: int, head: int) -> Tensor:
        """[queries, keys] for one head of one layer."""
        c, query, key = self.config, torch.arange(tokens)[:, None], torch.arange(tokens)
        every = c.get("dense_attention_every_n_layers", 2)
        if every and (index + 1) % every == 0:
            return key <= query
        size, stride = c.get("blocksparse_block_size", 64), c.get("blocksparse_vert_stride", 8)
        step = max(1, stride // c["num_attention_heads"])
        offset = 0 if c.get("blocksparse_homo_head_pattern", False) else head * step
        near = query // size - key // size < c.get("blocksparse_num_local_blocks", 16)
        visible: Tensor = (key <= query) & (near | ((key // size + offset + 1) % stride == 0))
        return visible

    def _rope(self, x: Tensor) -> Tensor:
        """RoPE, with dimensions d and d + size / 2 of a head as one complex number."""
        c, pairs = self.config, x.shape[-1] // 2
        rates = c.get("rope_embedding_base", 1e6) ** (-torch.arange(pairs) / pairs)
        rotations = []
        for position in range(len(x)):
            stretch, gain = self._scaling(max(self.prompt_length, position + 1))
            rotations.append(gain * torch.exp(1j * position * rates / stretch))
        rotated = torch.complex(*x.float().chunk(2, -1)) * torch.stack(rotations)[:, None, None]
        return torch.cat([rotated.real, rotated.imag], -1).to(self.dtype)

    def _scaling(self, length: int) -> tuple[Tensor, float]:
        """What divides the angles and what multiplies the result, in a sequence of this length."""
        table = self.config.get("rope_scaling")
        if table is None:
            return torch.tensor(1 / self.config.get("rope_position_scale", 1.0)), 1.0
        trained = table["original_max_position_embeddings"]
        kind, usual = "short", 1.0
        if length > trained:
            growth = max(1.0, self.config.get("max_position_embeddings", 8192) / trained)
            kind, usual = "long", math.sqrt(1 + math.log(growth, trained))
        gain = table.get(f"{kind}_mscale", -1)
        return torch.tensor(table[f"{kind}_factor"]), gain if gain > 0 else usual
