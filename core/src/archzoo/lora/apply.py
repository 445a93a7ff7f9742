"""Building an `Adapter` for a model from PEFT's tensors."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from archzoo.errors import BadCheckpoint, some, warn
from archzoo.layers.block_inputs import TokenIds
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.embedding import Embedding
from archzoo.layers.linear import Linear
from archzoo.layers.module import has_memory, own_weights, set_weight
from archzoo.layers.parallel.partition import ParamShard, Partition, param_shards, whole_shape
from archzoo.layers.sublayers import within
from archzoo.loader.bindings import Binding
from archzoo.loader.match import TIED
from archzoo.loader.quantised import size_of
from archzoo.lora import derived
from archzoo.lora.adapter import Adapter, Attribute, shallow_copy
from archzoo.lora.config import AdapterConfig
from archzoo.lora.fuse import RANK_MULTIPLE, fuse_factors, fuse_magnitudes
from archzoo.lora.peft import AdapterTensors
from archzoo.lora.targets import Factors, Targets, TokenRows, finite
from archzoo.registry.reader import StoredTensor
from archzoo.registry.weight_map import WeightMap

_BY_TOKEN = (*TIED, "head.bias")


def build_adapter(base: CausalLM, weight_map: WeightMap, files: AdapterTensors) -> Adapter:
    """This reads no base weight and talks to no other rank. `refresh` the result before use."""
    builder = _Builder(shallow_copy(base))
    targets = Targets(builder.model, weight_map, files)
    for binding, tensor in targets.replacements.items():
        builder.replace(binding, tensor)
    for side, rows in files.added_rows.items():
        builder.append_tokens(side, rows)
    if base.head.tied:
        builder.keep_tie(targets.replacements, files.config)
    builder.set_vocab()
    builder.set_tokens(targets.token_rows, base.head.tied)
    builder.add_loras(targets.factors())
    return builder.adapter_for(base)


class _Builder:
    """Edits a shallow copy of the model. What then differs from the base is the adapter."""

    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self._steps: dict[Attribute, list[derived.Step]] = defaultdict(list)

    def adapter_for(self, base: CausalLM) -> Adapter:
        originals = dict(zip(self.model.modules(), base.modules(), strict=True))
        attributes = {
            (original, name): value
            for module, original in originals.items()
            for name, value in (vars(module) | own_weights(module)).items()
            if name not in ("_parameters", "_modules")
            and value is not getattr(original, name, None)
        }
        steps = {
            (originals[module], name): own
            for (module, name), own in self._steps.items()
            if has_memory(getattr(module, name))  # or another PP stage holds it
        }
        return Adapter(attributes, steps)

    def replace(self, binding: Binding, tensor: StoredTensor) -> None:
        first, shape = binding.slots[0], binding.shape()
        if first.name in _BY_TOKEN and tensor.shape[1:] == shape[1:] and tensor.shape != shape:
            memory = self._resize(first.module, first.attribute, tensor.shape)
            nothing = torch.zeros(len(memory), dtype=torch.bool)
            self._steps[first.module, first.attribute] = [derived.Replace(memory, nothing)]
        for slot in binding.slots:
            if not (steps := self._steps[slot.module, slot.attribute]):
                memory = self._own(slot.module, slot.attribute)
                everything = torch.ones(memory.shape[: slot.row_axis + 1], dtype=torch.bool)
                steps.append(derived.Replace(memory, everything))
        binding.load(finite(tensor, binding.shape()))
        for own in (piece.binding for piece in binding.pieces()):
            for slot in own.slots:
                [step] = self._steps[slot.module, slot.attribute]
                assert isinstance(step, derived.Replace)
                slot.within(step.from_base)[... if own.expert is None else own.expert] = False

    def append_tokens(self, side: str, tensor: StoredTensor) -> None:
        module = self.model.embed if side == "input" else self.model.head
        vocab, hidden = whole_shape(module, "weight")
        rows, before = finite(tensor, (*tensor.shape[:1], hidden)).clone(), copy.copy(module)
        memory = self._resize(module, "weight", (vocab + len(rows), hidden))
        self._steps[module, "weight"].append(derived.AppendTokens(memory, rows, before, module))

    def keep_tie(self, replaced: Mapping[Binding, StoredTensor], config: AdapterConfig) -> None:
        """PEFT trains a copy of each of `modules_to_save`; any other saved table stays tied."""
        embed, head = self.model.embed, self.model.head
        changed = [module for module in (embed, head) if (module, "weight") in self._steps]
        tables = [binding.stored.name for binding in replaced if binding.slots[0].name in TIED]
        copies = () if config.ensure_weight_tying else tuple(config.modules_to_save or ())
        if len(changed) == 1 and not any(name.endswith(copies) for name in tables):
            self._tie(head if changed[0] is embed else embed, changed[0])

    def set_vocab(self) -> None:
        embed, head = self.model.embed, self.model.head
        sizes = {embed._vocab, *(whole_shape(head, name)[0] for name in own_weights(head))}
        if sizes == {head.outputs + head._padding}:
            return
        if len(sizes) > 1 or 0 in sizes or head._padding or list(head.buffers()):
            raise BadCheckpoint(
                f"the adapter changes the vocabulary of {head.outputs} tokens, but this model's "
                f"embedding and head would not agree on it ({some(sorted(sizes))})"
            )
        if max(sizes) > head.outputs and within(self.model, TokenIds):
            raise BadCheckpoint(
                "the adapter adds tokens, but this model also looks tokens up past its embedding"
            )
        head.outputs = sizes.pop()

    def set_tokens(self, trained: Mapping[nn.Module, TokenRows], tied: bool) -> None:
        """In a tied model, PEFT gives the embedding's rows to a head that has none of its own."""
        embed, head = self.model.embed, self.model.head
        head_follows = tied and trained.keys() == {embed}
        one_table = head.weight is embed.weight
        if one_table and not head_follows:
            for module in trained:
                self._set_rows(module, trained[module], self._own(module, "weight"))
            return
        for module in [*trained, *[head] * (head_follows and not one_table)]:
            has_copy = (module, "weight") in self._steps
            memory = module.get_parameter("weight") if has_copy else self._own(module, "weight")
            self._set_rows(module, trained.get(module) or trained[embed], memory)
        if one_table:
            self._tie(head, embed)

    def add_loras(self, updates: Mapping[Binding, Factors]) -> None:
        by_module: dict[nn.Module, dict[Binding, Factors]] = defaultdict(dict)
        for binding, factors in updates.items():
            for slot in binding.slots:
                by_module[slot.module][binding] = factors
        merged = 0
        for module, own in by_module.items():
            assert isinstance(module, Linear | Embedding)
            merged += self._add_lora(module, own)
        if merged:
            moe = any(binding.slots[0].stack for binding in updates)
            what = "the experts" if moe else "some weights"
            warn(f"the adapter is merged into a copy of {what}, which takes {size_of(merged)}")

    def _add_lora(self, module: derived.Layer, updates: Mapping[Binding, Factors]) -> int:
        """Returns the bytes of the merged copy, if it needs one."""
        magnitude = fuse_magnitudes(module, updates)
        # A plain Linear is never called: MoE and MLA kernels take its weight.
        if type(module) is Linear and (module.stack is not None or magnitude is not None):
            memory = self._own(module, "weight")
            lora = fuse_factors(
                module, updates, "meta" if memory.is_meta else "cpu", torch.float32, 1
            )
            self._steps[module, "weight"].append(derived.Merge(memory, module, lora, magnitude))
            return 0 if memory.is_meta else memory.nbytes
        device = self._device(module)
        module.lora = lora = fuse_factors(module, updates, device, self.model._dtype, RANK_MULTIPLE)
        if magnitude is not None:
            module.dora_scale = scale = torch.empty_like(magnitude, device=device)
            self._steps[module, "weight"].append(derived.ScaleDora(scale, module, lora, magnitude))
        return 0

    def _set_rows(self, module: nn.Module, trained: TokenRows, memory: Tensor) -> None:
        held = range(self.model.head.outputs)
        if outside := [token for token in trained.ids if token not in held]:
            raise BadCheckpoint(
                f"the adapter's trainable_token_indices {some(outside)} lie past the vocabulary of "
                f"{len(held)}; save it with save_embedding_layers=True"
            )
        if (place := param_shards(module).get("weight")) is not None:
            held = place.partition.spans[0].whole
        own = [i for i, token in enumerate(trained.ids) if token in held]
        ids = torch.tensor([trained.ids[i] - held.start for i in own], dtype=torch.long)
        step = derived.SetTokens(memory, ids, trained.rows[own].to(memory))
        self._steps[module, "weight"].append(step)

    def _tie(self, module: nn.Module, to: nn.Module) -> None:
        self._repartition(module, "weight", whole_shape(to, "weight")[0])
        set_weight(module, "weight", to.get_parameter("weight"))
        self._steps[module, "weight"] = list(self._steps[to, "weight"])

    def _own(self, module: nn.Module, name: str) -> Tensor:
        """New, unquantised memory for a parameter."""
        weight = own_weights(module)[name]
        if isinstance(weight, Tensor):
            set_weight(module, name, torch.empty_like(weight))
            return module.get_parameter(name)
        return self._allocate(module, name, weight.shape)

    def _resize(self, module: nn.Module, name: str, shape: Sequence[int]) -> Tensor:
        """New memory for a parameter that has a row for each token."""
        return self._allocate(module, name, (self._repartition(module, name, shape[0]), *shape[1:]))

    def _allocate(self, module: nn.Module, name: str, shape: Sequence[int]) -> Tensor:
        memory = torch.zeros(shape, device=self._device(module), dtype=self.model._dtype)
        set_weight(module, name, memory)
        return module.get_parameter(name)

    def _repartition(self, module: nn.Module, name: str, vocab: int) -> int:
        """Partition another vocabulary among TP ranks. Returns the rows that this rank holds."""
        if (place := param_shards(module).get(name)) is None:
            return vocab
        partition = Partition.padded(place.partition.group, vocab)
        vars(module)["_param_shards"] = param_shards(module) | {name: ParamShard(partition, 0)}
        return partition.length

    def _device(self, module: nn.Module) -> torch.device | str:
        return self.model._device if has_memory(own_weights(module)["weight"]) else "meta"
