"""The two file formats of `torch.save`: where the pickle is, and where the bytes of each storage are."""

from __future__ import annotations

import io
import os
import struct
import sys
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import IO, Any

import torch

from monai_nanguard.checkpoints.unpickling import Pickled, unpickle
from monai_nanguard.errors import NanGuardError

CHUNK_BYTES = 1 << 24

_ZIP_START = b"PK\x03\x04"
_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    **{"Half": torch.float16, "BFloat16": torch.bfloat16, "Float": torch.float32, "Double": torch.float64},
    **{"ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128},
    **{"Short": torch.int16, "Int": torch.int32, "QInt32": torch.int32, "Long": torch.int64},
}


class UnknownFormat(NanGuardError):
    """The file may be whole, but is nothing that can be checked."""


@dataclass
class Storage:
    """The memory of one or more tensors, as a range of the file's bytes."""

    dtype: torch.dtype
    size: int
    start: int = -1


def read_contents(stream: IO[bytes]) -> Any:
    """The saved object as `unpickle` gives it, with a `Storage` for each of torch's. A damaged file raises anything."""
    head = stream.read(32)
    stream.seek(0)
    if head.startswith(_ZIP_START):
        return _read_zip(stream)
    if _LEGACY_NUMBER.to_bytes(10, "little") in head:
        return _read_legacy(stream)
    if not head.strip(b"\0"):  # What a crash or a full disk leaves behind.
        raise EOFError("it starts with zeros" if head else "it is empty")
    raise UnknownFormat("it was not written by torch.save")


def _storage(kind: type[Pickled], length: int) -> Storage:
    """Untyped storages, and all other kinds, count in bytes."""
    dtype = _STORAGE_DTYPES.get(kind.name.rpartition(".")[2].removesuffix("Storage"), torch.uint8)
    return Storage(dtype, length * dtype.itemsize)


def _read_zip(stream: IO[bytes]) -> Any:
    with zipfile.ZipFile(stream) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

        def read(name: str) -> bytes:
            if members[name].compress_type != zipfile.ZIP_STORED:
                return archive.read(members[name])
            stream.seek(_data_start(stream, members[name]))  # zipfile insists on checksums, which torch may leave out.
            return stream.read(members[name].file_size)

        def read_pickle(name: str) -> Any:
            def resolve(reference: tuple[Any, ...]) -> Storage:
                _, kind, key, _, length = reference
                storage, member = _storage(kind, length), members[f"{name}/{key}"]
                if member.compress_type != zipfile.ZIP_STORED:
                    raise UnknownFormat("its tensors were compressed after saving. Load it and save it again")
                storage.start, storage.size = _data_start(stream, member), min(storage.size, member.file_size)
                return storage

            return unpickle(io.BytesIO(read(f"{name}.pkl")), resolve)

        if "data.pkl" not in members:
            raise UnknownFormat("it is a zip archive that was not written by torch.save")
        _verify_checksums(archive)
        if (read("byteorder").decode() if "byteorder" in members else "little") != sys.byteorder:
            raise UnknownFormat("it was written on a machine of another byte order")
        if "constants.pkl" in members:  # TorchScript, which moves the weights there when it freezes a module.
            return {"module": read_pickle("data"), "constants": read_pickle("constants")}
        return read_pickle("data")


def _verify_checksums(archive: zipfile.ZipFile) -> None:
    """Lost bytes often read as zeros, which are finite. torch writes a checksum of 0 if it is told to compute none."""
    for member in (member for member in archive.infolist() if member.CRC):
        with archive.open(member) as content:
            try:
                while content.read(CHUNK_BYTES):
                    pass
            except zipfile.BadZipFile:
                raise OSError(f"the checksum of {member.filename.partition('/')[2]} is wrong") from None


def _data_start(stream: IO[bytes], member: zipfile.ZipInfo) -> int:
    """A member's own header has 30 bytes, a name and padding. The central directory does not list that padding."""
    stream.seek(member.header_offset)
    start, name_length, padding = struct.unpack("<4s22xHH", stream.read(30))
    if start != _ZIP_START:
        raise zipfile.BadZipFile(f"the header of {member.filename} is missing")
    return member.header_offset + 30 + name_length + padding


def _read_legacy(stream: IO[bytes]) -> Any:
    """Three pickles of header, the object's, one that lists the storages, and then each storage after its length."""
    storages: dict[str, Storage] = {}

    def resolve(reference: tuple[Any, ...]) -> Any:
        if reference[0] == "module":
            return reference[1]
        _, kind, key, _, length, view = reference
        if view is not None:
            raise UnknownFormat("it was written by torch 0.4 or earlier. Load it and save it again")
        return storages.setdefault(key, _storage(kind, length))

    for _ in range(3):
        unpickle(stream)
    contents, keys = unpickle(stream, resolve), unpickle(stream)
    end = stream.tell()
    for key in keys:
        storages[key].start = end + 8
        end += 8 + storages[key].size
    if end > stream.seek(0, os.SEEK_END):
        raise EOFError("it is cut off")
    return contents


def update_checksums(stream: IO[bytes], changed: Collection[int]) -> None:
    """Make a zip archive valid again, after the storages that start at `changed` were overwritten in place."""
    stream.seek(0)
    if stream.read(4) != _ZIP_START:
        return
    with zipfile.ZipFile(stream) as archive:
        entry, members = archive.start_dir, archive.infolist()
    for member in members:
        if (start := _data_start(stream, member)) in changed:
            stream.seek(start)
            checksum = 0
            for done in range(0, member.file_size, CHUNK_BYTES):
                checksum = zlib.crc32(stream.read(min(CHUNK_BYTES, member.file_size - done)), checksum)
            # It is in the central directory, and again in the member's header or, as torch has it, after its data.
            end = start + member.file_size
            after_data = end + 4 if stream.read(4) == b"PK\x07\x08" else end
            for place in (entry + 16, after_data if member.flag_bits & 8 else member.header_offset + 14):
                stream.seek(place)
                stream.write(struct.pack("<I", checksum))
        stream.seek(entry + 28)
        entry += 46 + sum(struct.unpack("<HHH", stream.read(6)))
