"""For Zarr's format 3."""

import asyncio
from dataclasses import dataclass
from typing import Any

import numpy
from zarr.abc.codec import ArrayBytesCodec

from kernlet._compress import TYPES, compress, decompress, stream_info
from kernlet._errors import BadDataError
from kernlet._views import dtype_name
from kernlet.codecs._settings import stored_settings


@dataclass(frozen=True)
class KernletCodec(ArrayBytesCodec):  # type: ignore[misc]
    """An array's serializer. Each chunk is one stream. `fill` is by default the array's fill value."""

    abs: float
    fill: float | None = None
    is_fixed_size = False

    def __post_init__(self) -> None:
        bound, fill = stored_settings(self.abs, self.fill)
        object.__setattr__(self, "abs", bound)
        object.__setattr__(self, "fill", fill)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "KernletCodec":
        return cls(**data["configuration"])

    def to_dict(self) -> dict[str, Any]:
        fill = {} if self.fill is None else {"fill": self.fill}
        return {"name": "kernlet", "configuration": {"abs": self.abs, **fill}}

    def validate(self, *, dtype: Any, **_: Any) -> None:
        dtype_name("the array's type", dtype.to_native_dtype(), TYPES)

    def compute_encoded_size(self, *_: Any) -> int:
        raise NotImplementedError

    async def _encode_single(self, chunk: Any, spec: Any) -> Any:
        fill = spec.fill_value if self.fill is None else self.fill
        packed = await asyncio.to_thread(compress, chunk.as_numpy_array(), abs=self.abs, fill=fill)
        return spec.prototype.buffer.from_bytes(packed.data)

    async def _decode_single(self, chunk: Any, spec: Any) -> Any:
        packed = chunk.as_numpy_array().view(numpy.uint8)
        found, expected = stream_info(packed)[:2], (tuple(spec.shape), spec.dtype.to_native_dtype().name)
        if found != expected:
            raise BadDataError(f"a chunk has the shape and type {found}; expected {expected}")
        return spec.prototype.nd_buffer.from_numpy_array(await asyncio.to_thread(decompress, packed))
