"""A model's tensors, with the blocks' and experts' numbers taken out of their names."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]
_TOWER = re.compile(r"vision|visual|image|audio")
_EXPERT = re.compile(r"(?<=experts\.)(\d+)(?=\.)")


class Path(NamedTuple):
    in_block: bool
    name: str
    """Within the block, if it is in one. `{e}` is an expert's number."""


@dataclass
class Part:
    """A module's weight with its bias, or a parameter that stands alone."""

    shape: tuple[int, ...]
    """With the experts as the first axis, even where they are stored one by one."""
    tensor: str
    """The full name of its first tensor."""
    weight: str
    bias: str | None = None
    """What follows the path in their names."""
    blocks: set[int] = field(default_factory=set)


class Layout(NamedTuple):
    blocks: str
    """Where the blocks are, as a `WeightMap` has it."""
    parts: dict[Path, Part]

    @classmethod
    def of(cls, shapes: Shapes, blocks: str | None = None) -> "Layout":
        """By default, the blocks are the numbered modules, of no tower, with the most tensors."""
        text = (name for name in shapes if not _TOWER.search(name))
        numbered = Counter(m[1] for name in text if (m := re.match(r"(.*?)\.\d+\.", name)))
        prefix = blocks or max(numbered, key=numbered.__getitem__, default="model.layers")
        layout, biases = cls(f"{prefix}.{{i}}", {}), []
        for name, shape in shapes.items():
            path, block, expert = layout.locate(name)
            if re.search(r"\.bias$", name) and name.removesuffix("bias") + "weight" in shapes:
                biases.append((path._replace(name=path.name.removesuffix(".bias")), ".bias"))
            elif name.endswith("_bias") and len(shapes.get(name.removesuffix("_bias"), ())) > 1:
                biases.append((path._replace(name=path.name.removesuffix("_bias")), "_bias"))
            else:
                suffix = ".weight" if path.name.endswith(".weight") else ""
                path = path._replace(name=path.name.removesuffix(suffix))
                stack = () if expert is None else (1,)
                part = layout.parts.setdefault(path, Part((*stack, *shape), name, suffix))
                part.blocks |= set() if block is None else {block}
                if expert is not None:
                    part.shape = max(part.shape[0], expert + 1), *part.shape[1:]
        for path, suffix in biases:
            if path in layout.parts:
                layout.parts[path].bias = suffix
            else:  # of a block itself, whose weight has no module's name before it
                layout.parts[path] = Part((), path.name, "")
        return layout

    def locate(self, tensor: str) -> tuple[Path, int | None, int | None]:
        """A tensor's path, block and expert."""
        found = re.fullmatch(re.escape(self.blocks.removesuffix("{i}")) + r"(\d+)\.(.+)", tensor)
        name = found[2] if found else tensor
        expert = _EXPERT.search(name)
        path = Path(found is not None, _EXPERT.sub("{e}", name))
        return path, found and int(found[1]), expert and int(expert[0])


class Conversion(NamedTuple):
    """The same weights as they are published, and as transformers holds them, in their order."""

    published: list[Path]
    held: list[Path]


class Checkpoint:
    """The two layouts of one model with random weights, whose values show what became of what."""

    def __init__(self, published: Mapping[str, Tensor], held: Mapping[str, Tensor]) -> None:
        self.published, self.held = (
            Layout.of({name: tuple(tensors[name].shape) for name in sorted(tensors, key=_in_order)})
            for tensors in (published, held)
        )
        old, new = (
            {
                path: tensors[part.tensor]
                for path, part in own.parts.items()
                if path not in other.parts and part.tensor in tensors
            }
            for tensors, own, other in (
                (published, self.published, self.held),
                (held, self.held, self.published),
            )
        )
        self.conversions: list[Conversion] = []
        for path, tensor in new.items():
            if pieces := _pieces(tensor, old):
                whole = _pieces(old[pieces[0]], new) if len(pieces) == 1 else []
                self.conversions.append(Conversion(pieces, whole if len(whole) > 1 else [path]))
                old = {name: value for name, value in old.items() if name not in pieces}


def _pieces(whole: Tensor, tensors: Mapping[Path, Tensor]) -> list[Path]:
    """Those that begin somewhere in `whole`, in the order in which they do."""
    values, starts = whole.flatten(), {}
    for path, tensor in tensors.items():
        head = tensor.flatten()[:3]
        if head.dtype == values.dtype and len(head) and torch.isin(head, values).all():
            starts[path] = int((values == head[0]).nonzero()[0])
    return sorted(starts, key=starts.__getitem__)


def _in_order(name: str) -> list[str]:
    return [word.zfill(6) if word.isdigit() else word for word in name.split(".")]
