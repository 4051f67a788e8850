"""List the tensors in a safetensors or PyTorch file, without reading their values."""

from __future__ import annotations

import collections
import json
import math
import os
import pickle
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

# By safetensors' name for a type: its bits, torch's name, and the class of its storage.
DTYPES = {
    "BOOL": (8, "bool", "BoolStorage"),
    "U8": (8, "uint8", "ByteStorage"),
    "I8": (8, "int8", "CharStorage"),
    "I16": (16, "int16", "ShortStorage"),
    "I32": (32, "int32", "IntStorage"),
    "I64": (64, "int64", "LongStorage"),
    "U16": (16, "uint16", None),
    "U32": (32, "uint32", None),
    "U64": (64, "uint64", None),
    "F4": (4, "float4_e2m1fn_x2", None),
    "F8_E4M3": (8, "float8_e4m3fn", None),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz", None),
    "F8_E5M2": (8, "float8_e5m2", None),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz", None),
    "F8_E8M0": (8, "float8_e8m0fnu", None),
    "F16": (16, "float16", "HalfStorage"),
    "BF16": (16, "bfloat16", "BFloat16Storage"),
    "F32": (32, "float32", "FloatStorage"),
    "F64": (64, "float64", "DoubleStorage"),
    "C64": (64, "complex64", "ComplexFloatStorage"),
}
# The limit of the safetensors format, which serves for pickles too.
MAX_HEADER_BYTES = 100_000_000
ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LFS_POINTER = b"version https://git-lfs"


class DamagedFile(Exception):
    """No loader can read the file. The message continues a sentence that begins with its name."""


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int  # In bytes.


@dataclass
class Contents:
    tensors: dict[str, Tensor]
    # What a pickle holds besides tensors: the keys of other values, and the code that it names.
    other_keys: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)


def read_contents(file: IO[bytes], name: str) -> Contents:
    """Read a weight file of the format that its `name` ends in. Raises `DamagedFile`."""
    length = file.seek(0, os.SEEK_END)
    file.seek(0)
    opening = file.read(len(LFS_POINTER))
    if not opening:
        raise DamagedFile("is empty")
    if opening == LFS_POINTER:
        raise DamagedFile("is a Git LFS pointer, and holds no weights")
    file.seek(0)
    if name.endswith(".safetensors"):
        contents = _read_safetensors(file, length)
    else:
        contents = _read_pytorch(file, opening.startswith(ZIP_MAGIC))
    end = max((tensor.start + tensor.size for tensor in contents.tensors.values()), default=0)
    if length < end:
        raise DamagedFile(f"is cut off: it has {length:,} bytes, and its header says {end:,}")
    if length > end > 0 and name.endswith(".safetensors"):
        raise DamagedFile(f"is too long: it has {length:,} bytes, and its header says {end:,}")
    return contents


def byte_count(dtype: str, values: int) -> int:
    return values * DTYPES[dtype][0] // 8


def _read_safetensors(file: IO[bytes], length: int) -> Contents:
    header_size = int.from_bytes(file.read(8), "little")
    if header_size > MAX_HEADER_BYTES:
        raise DamagedFile("is not a safetensors file")
    if length < 8 + header_size:
        raise DamagedFile(f"is cut off inside its header, after {length:,} bytes")
    text, tensors = file.read(header_size), {}
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = map(int, entry["data_offsets"])
            shape = tuple(map(int, entry["shape"]))
            is_negative = min((begin, *shape)) < 0
            if is_negative or end - begin != byte_count(entry["dtype"], math.prod(shape)):
                raise DamagedFile(f"has a header whose entry for {name} contradicts itself")
            tensors[name] = Tensor(entry["dtype"], shape, 8 + header_size + begin, end - begin)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
        raise DamagedFile("is not a safetensors file") from None
    return Contents(tensors)


class _Storage(NamedTuple):
    key: str
    dtype: str
    values: int


class _View(NamedTuple):
    storage: _Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Inert:
    """Takes the place of every class and function that a pickle names, and does nothing."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


def _view(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> _View:
    # The newest of torch's functions names the type after the gradient flag and the hooks.
    dtype = rest[2] if len(rest) > 2 and isinstance(rest[2], str) else storage.dtype
    return _View(storage, dtype, offset, tuple(shape), tuple(strides))


class _Unpickler(pickle.Unpickler):
    """Imports nothing: tensors become descriptions, and anything else becomes `_Inert`."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, _Storage] = {}
        self.imports: list[str] = []

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch._utils" and name.startswith("_rebuild_tensor"):
            return lambda *arguments: _view(*arguments)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda view, *rest: view
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return "U8"
        for dtype, (_, *names) in DTYPES.items():
            if module == "torch" and name in names:
                return dtype
        self.imports.append(f"{module}.{name}")
        return type("Inert", (_Inert,), {})

    def persistent_load(self, identity: Any) -> _Storage:
        _, dtype, key, _, values, *_ = identity
        return self.storages.setdefault(key, _Storage(key, dtype, values))


def _read_pytorch(file: IO[bytes], is_zip: bool) -> Contents:
    try:
        state, imports, start_of = _open_zip(file) if is_zip else _open_legacy(file)
        if not isinstance(state, dict):
            raise DamagedFile("holds a pickled object, where a loader needs named tensors")
        views = {str(name): view for name, view in state.items() if isinstance(view, _View)}
        tensors = {name: _place(view, start_of(view.storage.key)) for name, view in views.items()}
    except zipfile.BadZipFile:
        raise DamagedFile("is cut off: its archive has no end") from None
    except (
        pickle.UnpicklingError,
        struct.error,
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        MemoryError,
        RuntimeError,
        TypeError,
        ValueError,
    ):
        raise DamagedFile("is cut off, or is not a PyTorch file") from None
    other_keys = [str(name) for name in state if str(name) not in tensors]
    return Contents(tensors, other_keys, imports)


def _place(view: _View, storage_start: int) -> Tensor:
    steps = [(view.shape[axis] - 1) * stride for axis, stride in enumerate(view.strides)]
    span = 1 + sum(steps) if math.prod(view.shape) else 0
    start = storage_start + byte_count(view.dtype, view.offset)
    return Tensor(view.dtype, tuple(map(int, view.shape)), start, byte_count(view.dtype, span))


def _open_zip(file: IO[bytes]) -> tuple[Any, list[str], Callable[[str], int]]:
    """Return the unpickled state, the code that it names, and where each storage starts."""
    archive = zipfile.ZipFile(file)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if members["data.pkl"].file_size > MAX_HEADER_BYTES:
        raise ValueError("the pickle is too large")
    with archive.open(members["data.pkl"]) as stream:
        unpickler = _Unpickler(stream)
        state = unpickler.load()

    def start_of(key: str) -> int:
        # torch pads each member's own header, so the directory does not say where its data starts.
        header = members[f"data/{key}"].header_offset
        file.seek(header + 26)
        name_size, extra_size = struct.unpack("<HH", file.read(4))
        return int(header + 30 + name_size + extra_size)

    return state, unpickler.imports, start_of


def _open_legacy(file: IO[bytes]) -> tuple[Any, list[str], Callable[[str], int]]:
    """Before torch 1.6: five pickles, and then each storage behind its length."""
    magic, _protocol, _system = (_Unpickler(file).load() for _ in range(3))
    if magic != LEGACY_MAGIC:
        raise ValueError("another pickle")
    unpickler = _Unpickler(file)
    state, keys = unpickler.load(), _Unpickler(file).load()
    starts, position = {}, file.tell()
    for key in keys:
        storage = unpickler.storages[key]
        starts[key] = position + 8
        position += 8 + byte_count(storage.dtype, storage.values)
    return state, unpickler.imports, starts.__getitem__
