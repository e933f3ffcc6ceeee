"""Finding the tensors in what a checkpoint holds, and reading or overwriting their values a part at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, Literal

import torch

from monai_nanguard.checkpoints.formats import CHUNK_BYTES, Storage
from monai_nanguard.checkpoints.unpickling import Pickled

Owner = Literal["network", "optimizer", "unknown"]

_PLAIN_TENSORS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class StoredTensor:
    """One tensor in a checkpoint file.

    Attributes:
        name: The keys that lead to it, joined by dots: "optimizer.state.3.exp_avg".
        owner: What it is part of, as far as the keys around it show.
        storage: The bytes that it is a view of. `offset` and `strides` count in elements of `dtype`.
    """

    name: str
    owner: Owner
    storage: Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def key(self) -> str:
        """The last part of the name: "exp_avg"."""
        return self.name.rpartition(".")[2]

    @property
    def parent(self) -> str:
        """The rest of the name. It is shared by the tensors of one layer, or by the state of one parameter."""
        return self.name.rpartition(".")[0]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def repeats(self) -> int:
        """How often an expanded tensor shows each value that it stores."""
        return math.prod(length for stride, length in zip(self.strides, self.shape, strict=True) if not stride)

    def _axes(self) -> list[tuple[int, int]]:
        """The stride and length of each axis, the slowest first, so that no value is met twice."""
        axes = sorted((axis for axis in zip(self.strides, self.shape, strict=True) if axis[0]), reverse=True)
        return axes if math.prod(length for _, length in axes) <= _span(axes) else [(1, _span(axes))]

    def parts(self, stream: IO[bytes]) -> Iterator[torch.Tensor]:
        """Tensors that hold each of the stored values once, in no particular shape."""
        return (part for _, _, part in self._read(stream))

    def fill(self, stream: IO[bytes], value: float, where: torch.Tensor | None = None) -> None:
        """Overwrite all values in the file, or those that `where` marks in the order of `parts`."""
        done = 0
        for start, memory, part in self._read(stream):
            if where is None:
                part.fill_(value)
            else:
                part.masked_fill_(where[done : done + part.numel()].view(part.shape), value)
            done += part.numel()
            stream.seek(start)
            stream.write(memory)

    def _read(self, stream: IO[bytes]) -> Iterator[tuple[int, bytearray, torch.Tensor]]:
        if not self.size:
            return
        width = self.dtype.itemsize
        for offset, part in _split(self.offset, self._axes(), CHUNK_BYTES // width):
            if offset < 0 or (offset + _span(part)) * width > self.storage.size:
                raise EOFError(f"{self.name} reaches beyond its storage")
            start, memory = self.storage.start + offset * width, bytearray(_span(part) * width)
            stream.seek(start)
            if stream.readinto(memory) != len(memory):  # type: ignore[attr-defined]
                raise EOFError("it is cut off")
            strides, shape = [stride for stride, _ in part], [length for _, length in part]
            yield start, memory, torch.frombuffer(memory, dtype=self.dtype).as_strided(shape, strides)


def _span(axes: list[tuple[int, int]]) -> int:
    """The number of elements from the first of a view to its last, gaps included. An axis is a stride and a length."""
    return 1 + sum(stride * (length - 1) for stride, length in axes)


def _split(offset: int, axes: list[tuple[int, int]], limit: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Halve a view along its slowest axis until no part spans more than `limit` elements."""
    if _span(axes) <= limit:
        yield offset, axes
        return
    (stride, length), *rest = axes
    if length == 1:
        yield from _split(offset, rest, limit)
        return
    half = length // 2
    yield from _split(offset, [(stride, half), *rest], limit)
    yield from _split(offset + stride * half, [(stride, length - half), *rest], limit)


def find_tensors(contents: Any) -> Iterator[StoredTensor]:
    """Every tensor in the result of `read_contents`, also inside objects that were pickled whole."""
    pending: list[tuple[tuple[str, ...], Owner, Any]] = [((), "unknown", contents)]
    seen: dict[int, Any] = {}  # Objects may refer to each other. Keeping them keeps their ids apart.
    while pending:
        path, owner, node = pending.pop()
        node = _unwrapped(node)
        if isinstance(node, Pickled) and node.name in _PLAIN_TENSORS:
            storage, offset, shape, strides, *rest = node.args
            dtype = vars(torch)[rest[2].name.removeprefix("torch.")] if node.name.endswith("v3") else storage.dtype
            yield StoredTensor(".".join(path) or "tensor", owner, storage, dtype, offset, tuple(shape), tuple(strides))
        elif id(node) not in seen and (children := children_of(node)):
            seen[id(node)] = node
            is_network = any(isinstance(key, str) and key.endswith(("weight", "bias")) for key in children)
            for position, (key, child) in reversed(list(enumerate(children.items()))):
                inner: Owner = owner
                if key == "state" and "param_groups" in children:
                    inner = "optimizer"
                elif key in _MODULE_TABLES or (is_network and owner == "unknown"):
                    inner = "network"
                step = () if key in _MODULE_TABLES else (str(key if isinstance(key, str | int) else position),)
                pending.append(((*path, *step), inner, child))


def _unwrapped(node: Any) -> Any:
    """The tensor inside a Parameter or a subclass. The metadata of a MetaTensor is left out: NaN is normal there."""
    if isinstance(node, Pickled) and node.name.startswith("torch._utils._rebuild_parameter"):
        return _unwrapped(node.args[0])
    if isinstance(node, Pickled) and node.name.startswith("torch._tensor._rebuild_from_type"):
        rebuild, _, args, state = node.args
        return state if rebuild.name.endswith("wrapper_subclass") else rebuild(*args)
    return node


def children_of(node: Any) -> dict[Any, Any]:
    """What a container or a pickled object holds, by key, attribute or position."""
    if isinstance(node, dict):
        return node
    if isinstance(node, list | tuple | set | frozenset):
        return dict(enumerate(node))
    if not isinstance(node, Pickled):
        return {}
    if node.name == "collections.OrderedDict" and node.args:  # As Python 2 wrote it.
        return dict(node.args[0])
    attributes = node.state if isinstance(node.state, dict) else {"__state__": node.state}
    others = {"__args__": node.args, **attributes, **dict(enumerate(node.elements))}
    return {**node.entries, **{key: value for key, value in others.items() if key not in node.entries}}
