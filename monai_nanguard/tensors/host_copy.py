"""Copies of many tensors in host memory, made with few transfers and into memory that is used again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from monai_nanguard import torch_compat
from monai_nanguard.tensors.memory import bare, in_memory_order

# The tensors of a device are gathered there in this many parts, so one part needs an eighth of their size.
_TRANSFERS = 8


class HostCopy:
    """Holds one block of host memory for each device. Each call of `take` overwrites the copies of the last one."""

    def __init__(self) -> None:
        self._blocks: dict[torch.device, Tensor] = {}

    def take(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A copy of each tensor on the host."""
        copies: dict[int, Tensor] = {}
        groups: dict[torch.device, dict[int, Tensor]] = {}
        with torch.inference_mode(False), torch.no_grad(), torch_compat.without_subclasses():
            for index, tensor in enumerate(tensors):
                if _is_one_block(tensor):
                    groups.setdefault(tensor.device, {})[index] = bare(tensor)
                else:
                    copies[index] = tensor.detach() if tensor.is_meta else tensor.detach().to("cpu", copy=True)
            for device, group in groups.items():
                # The widest types come first, so that each tensor starts at a multiple of its element's size.
                order = sorted(group, key=lambda index: -group[index].element_size())
                copies.update(zip(order, self._copy(device, [group[index] for index in order]), strict=True))
        return [copies[index] for index in range(len(tensors))]

    def _copy(self, device: torch.device, tensors: list[Tensor]) -> list[Tensor]:
        sizes = [tensor.nbytes for tensor in tensors]
        if device not in self._blocks or len(self._blocks[device]) != sum(sizes):
            self._blocks.pop(device, None)
            self._blocks[device] = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        block = self._blocks[device]
        parts = zip(block.split(sizes), tensors, strict=True)
        copies = [part.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()) for part, tensor in parts]
        if device.type != "cpu":
            try:
                _transfer(tensors, block)
                return copies
            except torch.OutOfMemoryError:
                pass  # One tensor at a time is slower, and needs no memory on the device.
        torch_compat.copy_all(copies, tensors)
        return copies


def _is_one_block(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    return tensor.numel() > 0 and (tensor.is_contiguous() or in_memory_order(tensor).is_contiguous())


def _transfer(tensors: list[Tensor], block: Tensor) -> None:
    size = -(-len(block) // _TRANSFERS)
    for target, pieces in zip(block.split(size), _in_parts(tensors, size), strict=True):
        target.copy_(pieces[0] if len(pieces) == 1 else torch.cat(pieces))


def _in_parts(tensors: list[Tensor], size: int) -> Iterator[list[Tensor]]:
    """The tensors' bytes, as lists of views that are `size` bytes together."""
    pieces, room = [], size
    for tensor in tensors:
        rest = in_memory_order(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        while len(rest):
            pieces.append(rest[:room])
            rest, room = rest[room:], room - len(pieces[-1])
            if not room:
                yield pieces
                pieces, room = [], size
    if pieces:
        yield pieces
