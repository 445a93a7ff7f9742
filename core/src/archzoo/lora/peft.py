"""A PEFT LoRA adapter's config and tensors, under the names of the model that it adapts."""

import re
from collections import defaultdict
from functools import cache
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, FiniteFloat, PositiveInt, model_validator

from archzoo.checkpoint.readers import reading
from archzoo.checkpoint.source import Source
from archzoo.errors import ArchzooError, some
from archzoo.quant.stored import matches, parsed
from archzoo.registry.reader import StoredTensor

CONFIG = "adapter_config.json"
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.default)?\.weight|embedding_([AB])(?:\.default)?)")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.(weight|bias)$)")
_EXTRA_ROWS = re.compile(r"(?:.*\.)?(input|output)_embeddings(?:\.weight)?")
_REFUSED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "megatron_config",
)


class Settings(BaseModel):
    peft_type: Literal["LORA"] = "LORA"
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    peft_version: str | None = None
    ensure_weight_tying: bool = False
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True
    """The others, such as PiSSA and LoftQ, change the base weights."""

    @model_validator(mode="before")
    @classmethod
    def _plain_lora(cls, raw: dict[str, Any]) -> dict[str, Any]:
        if refused := [option for option in _REFUSED if raw.get(option)]:
            raise ValueError(f"{some(refused)}; merge the adapter into its base with PEFT")
        return raw

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = int(_first(self.rank_pattern, module, self.r))
        alpha = _first(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


class Factors(NamedTuple):
    """The update `scale * b @ a` to the weight `name`."""

    name: str
    a: StoredTensor
    b: StoredTensor
    scale: float


class Stack(NamedTuple):
    """A parameter that holds all of a layer's experts, and the factors saved on its module."""

    name: str
    pairs: list[tuple[StoredTensor, StoredTensor]]


class AdapterFiles:
    """Headers only. The tensors, not `target_modules`, say what is adapted."""

    def __init__(self, source: Source) -> None:
        self.source, self.settings = source, settings_of(source)
        self.whole: dict[str, StoredTensor] = {}
        """Tensors that replace the base's."""
        self.extra_rows: dict[str, StoredTensor] = {}
        """Added tokens' rows of the "input" and "output" tables, where those come alone."""
        pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for tensor in _tensors(source):
            name = tensor.name.removeprefix("base_model.model.")
            if tensor.dtype is None:
                raise ArchzooError(f"{tensor.name} is {tensor.dtype_name}, but should be a float")
            if factor := _FACTOR.fullmatch(name):
                pairs[factor[1]][factor[2] or factor[3]] = tensor
            elif rows := _EXTRA_ROWS.fullmatch(name):
                self.extra_rows[rows[1]] = tensor
            elif ".original_module." not in name:
                self.whole[_WRAPPER.sub("", name)] = tensor
        self.factors: dict[str, Factors] = {}
        self.stacks: dict[str, Stack] = {}
        for module, pair in pairs.items():
            if len(pair) < 2:
                raise ArchzooError(f"the adapter's {module}.lora_{min(pair)} lacks its partner")
            self._file(module.replace(".base_layer", ""), pair["A"], pair["B"])

    def sample(self) -> list[object]:
        """Enough to tell it from another adapter."""
        tensors = [factors.b for factors in self.factors.values()][-1:]
        tensors += [b for stack in self.stacks.values() for _, b in stack.pairs][-1:]
        tensors = tensors or [*self.whole.values(), *self.extra_rows.values()][-1:]
        return [self.settings, list(self.factors), *(tensor.read() for tensor in tensors)]

    def by_expert(self, stack: Stack, shape: tuple[int, ...], transposed: bool) -> list[Factors]:
        """For a stack [experts, out, in], or with `transposed` [experts, in, out].

        Only their shapes tie factors to their parameter.
        """
        experts, name = shape[0], stack.name
        outputs, inputs = shape[:0:-1] if transposed else shape[1:]
        rank, scale = self.settings.rank_and_scale(name)
        wanted = (experts * rank, inputs), (outputs, experts * rank)
        fitting = [(a, b) for a, b in stack.pairs if (a.shape, b.shape) == wanted]
        version = tuple(map(int, re.findall(r"\d{1,6}", self.settings.peft_version or "")))
        # Some releases swap the two factors' roles, which a square matrix would not show.
        doubtful = version[:3] == (0, 19, 0) if transposed else version < (0, 22)
        if len(fitting) != 1 or (outputs == inputs and doubtful):
            raise ArchzooError(
                f"the adapter's target_parameters do not have PEFT 0.22's shapes for {name}, "
                f"{list(wanted[0])} and {list(wanted[1])}; merge it into its base with PEFT"
            )
        a, b = (tensor._replace(fetch=cache(tensor.fetch)) for tensor in fitting[0])
        return [
            Factors(
                name,
                _part(a, (rank, inputs), (slice(e * rank, (e + 1) * rank),)),
                _part(b, (outputs, rank), (slice(None), slice(e, None, experts))),
                scale,
            )
            for e in range(experts)
        ]

    def _file(self, module: str, a: StoredTensor, b: StoredTensor) -> None:
        targets = self.settings.target_parameters or ()
        leaves = ((f"{module}.{target.rpartition('.')[2]}", target) for target in targets)
        paths = {path for path, target in leaves if f".{path}".endswith(f".{target}")}
        name = f"{module}.weight"
        if module.endswith("experts") and paths:
            for path in paths:
                self.stacks.setdefault(path, Stack(path, [])).pairs.append((a, b))
            return
        rank, scale = self.settings.rank_and_scale(name if name in paths else module)
        if a.shape[:-1] != (rank,) or b.shape[1:] != (rank,) or name in self.factors:
            raise ArchzooError(
                f"{CONFIG} gives {module} one pair of factors of rank {rank}, "
                f"but it has {a.name} {list(a.shape)} and {b.name} {list(b.shape)}"
            )
        self.factors[name] = Factors(name, a, b, scale)


def _part(whole: StoredTensor, shape: tuple[int, int], index: tuple[slice, ...]) -> StoredTensor:
    return whole._replace(shape=shape, fetch=lambda: whole.read()[index])


def settings_of(source: Source) -> Settings:
    raw = source.json(CONFIG)
    if raw is None:
        raise ArchzooError(f"{source.name} is not an adapter: it has no {CONFIG}")
    return parsed(Settings, raw, f"the adapter {source.name}")


def _tensors(source: Source) -> list[StoredTensor]:
    names = [f"adapter_model{suffix}" for suffix in source.readers.suffixes]
    if source.weights_file not in (None, CONFIG):
        names = [str(source.weights_file)]
    for name in names:
        if (path := source.find(name)) is not None:
            with reading(path):
                return list(source.readers.of(name).tensors(path, source.options))
    raise ArchzooError(f"the adapter {source.name} has no {names[0]}")


def _first(
    patterns: dict[str, int] | dict[str, float] | None, module: str, default: float
) -> float:
    """A pattern must match the end of the module's path, from just after a dot."""
    found = (v for key, v in (patterns or {}).items() if matches(rf"(.*\.)?({key})$", module))
    return next(found, default)
