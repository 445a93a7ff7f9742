"""Which weight of a model each of an adapter's tensors is for."""

from typing import NamedTuple

from torch import Tensor

from archzoo.errors import BadCheckpoint, Unsupported, some, warn
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.embedding import Embedding
from archzoo.layers.linear import Linear
from archzoo.loader.bindings import Binding, bind
from archzoo.loader.match import TIED
from archzoo.lora.config import CONFIG, MERGE_IT, AdapterConfig
from archzoo.lora.names import is_outside, settle
from archzoo.lora.peft import AdapterTensors, LoraTensors
from archzoo.registry.reader import StoredTensor
from archzoo.registry.weight_map import WeightMap


class Factors(NamedTuple):
    """The update `scale * b @ a` to a weight [out, in], or to each of a stack of experts."""

    a: Tensor
    b: Tensor
    scale: float
    magnitude: Tensor | None = None


class TokenRows(NamedTuple):
    ids: list[int]
    rows: Tensor


class Targets:
    """An adapter's tensors by binding. Those for a vision tower and the like are left out."""

    def __init__(self, model: CausalLM, weight_map: WeightMap, files: AdapterTensors) -> None:
        self._config = config = files.config
        self._loras = files.loras
        self._factors: dict[Binding, Factors] = {}
        self._bindings = bindings = _bindings(model, weight_map, files)
        self.replacements = {bindings[k]: t for k, t in files.replacements.items() if k in bindings}
        self.token_rows = {
            binding.slots[0].module: _token_rows(binding, config.trained_tokens(module), tensor)
            for module, tensor in files.token_rows.items()
            if (binding := bindings.get(f"{module}.weight")) is not None
        }
        if not bindings and not files.added_rows:
            if not (files.loras or files.replacements or files.token_rows):
                raise BadCheckpoint(f"the adapter {files.name} has no weights")
            warn(f"the adapter {files.name} leaves the language model as it is")

    def factors(self) -> dict[Binding, Factors]:
        """Call it once, after the model has the adapter's vocabulary."""
        config, bindings = self._config, self._bindings
        stacks: list[tuple[Binding, str, LoraTensors]] = []
        for lora in self._loras:
            parameters = [name for name in config.parameters_of(lora.module) if name in bindings]
            if stacked := [name for name in parameters if _is_stack(bindings[name])]:
                name = _stack_that_fits(lora, {name: bindings[name] for name in stacked})
                stacks.append((bindings[name], name, lora))
            elif (binding := bindings.get(name := f"{lora.module}.weight")) is not None:
                target = name if name in parameters else lora.module
                self._add(binding, _matrix_factors(binding, target, lora, config))
            elif parameters:
                raise _not_adaptable(parameters[0])
        self._add_stacks(stacks)
        return self._factors

    def _add(self, binding: Binding, factors: Factors) -> None:
        if self._factors.setdefault(binding, factors) is not factors:
            raise BadCheckpoint(f"the adapter has two pairs of factors for {binding.name}")

    def _add_stacks(self, stacks: list[tuple[Binding, str, LoraTensors]]) -> None:
        """Shapes say which axis lora_A spans. A square stack follows the others, or the version."""
        shown = {
            (binding.transposed, lora.a.shape[1] == binding.shape()[2])
            for binding, _, lora in stacks
            if lora.a.shape[1] != lora.b.shape[0]
        }
        for binding, name, lora in stacks:
            experts, middle, last = binding.shape()
            spans_last: bool | None = lora.a.shape[1] == last
            if middle == last:
                by_version = self._config.a_spans_last_axis(binding.transposed)
                spans_last = dict(shown).get(binding.transposed, by_version)
            if spans_last is None or lora.magnitude is not None:
                raise Unsupported(
                    f"PEFT {self._config.peft_version} leaves the layout of target_parameters "
                    f"open for {name}; {MERGE_IT}"
                )
            rank, scale = self._config.rank_and_scale(name)
            _check_rank(lora, name, rank, experts)
            a = finite(lora.a).unflatten(0, (experts, rank))
            b = finite(lora.b).unflatten(1, (rank, experts)).permute(2, 0, 1)
            if spans_last == binding.transposed:  # lora_A spans the outputs
                a, b = b.mT, a.mT
            self._add(binding, Factors(a, b, scale))


def _bindings(model: CausalLM, weight_map: WeightMap, files: AdapterTensors) -> dict[str, Binding]:
    """By the adapter's own names. A tensor that fits nowhere is an error."""
    if files.labels and model._classifier is None:
        raise Unsupported(f"the adapter {files.name} brings a classifier; pass it to load instead")
    known = {b.name: b for ways in bind(model, weight_map) for way in ways[::-1] for b in way}
    choices = [[name] for name in files.replacements]
    choices += [[f"{module}.weight"] for module in files.token_rows]
    choices += [[f"{m}.weight", *files.config.parameters_of(m)] for m, *_ in files.loras]
    names = settle(known.keys(), (name for own in choices for name in own))
    tied = tuple(f"{module}." for pair in weight_map.tied.items() for module in pair)
    if shared := [own for name, own in names.items() if name.startswith(tied)]:
        raise Unsupported(f"the adapter changes one block's use of a tied weight: {some(shared)}")
    settled = {own: name for name, own in names.items()}
    stray = [
        own[0]
        for own in choices
        if not any(settled[n] in known or is_outside(settled[n], n, weight_map.ignore) for n in own)
    ]
    if stray:
        raise BadCheckpoint(f"the adapter does not fit this model, which has no {some(stray)}")
    return {own: known[name] for own, name in settled.items() if name in known}


def _is_stack(binding: Binding) -> bool:
    return binding.slots[0].stack is not None and len(binding.shape()) == 3


def _stack_that_fits(lora: LoraTensors, stacks: dict[str, Binding]) -> str:
    """PEFT's names do not say which parameter of a module a pair of factors is for."""
    sides = sorted([*lora.a.shape[1:], *lora.b.shape[:-1]])
    fitting = [name for name, binding in stacks.items() if sorted(binding.shape()[1:]) == sides]
    if len(fitting) != 1:
        raise BadCheckpoint(
            f"the adapter does not fit this model: {lora.a.name} {list(lora.a.shape)} and its "
            f"lora_B {list(lora.b.shape)} must fit one of the target_parameters {some(stacks)}"
        )
    return fitting[0]


def _matrix_factors(
    binding: Binding, target: str, lora: LoraTensors, config: AdapterConfig
) -> Factors:
    slot, shape = binding.slots[0], binding.shape()
    stacked = slot.stack is not None and binding.expert is None
    if not isinstance(slot.module, Linear | Embedding) or stacked or binding.stored.transform:
        raise _not_adaptable(target)
    rank, scale = config.rank_and_scale(target)
    _check_rank(lora, target, rank, 1)
    inputs_first = binding.transposed != isinstance(slot.module, Embedding)
    outputs, inputs = shape[::-1] if inputs_first else shape
    a, b = finite(lora.a, (rank, inputs)), finite(lora.b, (outputs, rank))
    return Factors(a, b, scale, finite(lora.magnitude, (outputs,)) if lora.magnitude else None)


def _check_rank(lora: LoraTensors, target: str, rank: int, experts: int) -> None:
    a, b = lora.a, lora.b
    if a.shape[:-1] != (rank * experts,) or b.shape[1:] != (rank * experts,):
        raise BadCheckpoint(
            f"{CONFIG} gives {target} rank {rank}, "
            f"but the adapter has {a.name} {list(a.shape)} and {b.name} {list(b.shape)}"
        )


def _token_rows(binding: Binding, ids: list[int], tensor: StoredTensor) -> TokenRows:
    if binding.slots[0].name not in TIED or binding.stored.transform or binding.transposed:
        raise Unsupported(f"trainable_token_indices cannot apply to {binding.name}; {MERGE_IT}")
    return TokenRows(ids, finite(tensor, (len(ids), binding.shape()[1])))


def _not_adaptable(target: str) -> Unsupported:
    return Unsupported(f"the adapter targets {target}, which cannot take LoRA here; {MERGE_IT}")


def finite(tensor: StoredTensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """The values of one of an adapter's tensors, which must be finite and have this shape."""
    if shape is not None and tensor.shape != shape:
        raise BadCheckpoint(
            f"the adapter does not fit this model: {tensor.name} is {list(tensor.shape)} "
            f"but should be {list(shape)}"
        )
    values = tensor.read()
    if not values.isfinite().all():
        raise BadCheckpoint(f"the adapter's {tensor.name} has values that are not finite")
    return values
