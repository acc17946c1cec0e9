import json

import numcodecs
import numpy as np
import pytest
import xarray
import zarr
from support import normal, same

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated")
FIELD = np.cumsum(normal(30, 700), axis=1)
BOUND = 0.013


def create(store, version, dtype="float32", **options):
    if version == 3:
        options |= {"serializer": {"name": "kernlet", "configuration": {"abs": BOUND}}, "compressors": None}
    else:
        options |= {"compressors": numcodecs.get_codec({"id": "kernlet", "abs": BOUND})}
    return zarr.create_array(store, shape=FIELD.shape, chunks=(16, 512), dtype=dtype, zarr_format=version, **options)


@pytest.mark.parametrize(("version", "options"), [(3, {}), (3, {"shards": (32, 512)}), (2, {}), (2, {"order": "F"})])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_bound_holds_while_chunks_are_rewritten(tmp_path, version, options, dtype):
    field = FIELD.astype(dtype)
    stored = create(tmp_path, version, dtype, **options)
    for column in range(0, 700, 100):
        stored[:, column : column + 100] = field[:, column : column + 100]
    back = zarr.open_array(tmp_path)[:]
    assert back.dtype == dtype
    assert 0 < np.abs(back.astype("float64") - field).max() <= BOUND
    assert stored.nbytes_stored() < field.size * 2


def test_the_stored_configuration_and_the_fill_value(tmp_path):
    stored = create(tmp_path, 3, fill_value=-999.001)
    stored[:3] = FIELD[:3]
    same(stored[3:], np.full((27, 700), -999.001, "float32"))
    assert json.loads((tmp_path / "zarr.json").read_text())["codecs"] == [
        {"name": "kernlet", "configuration": {"abs": BOUND}}
    ]


@pytest.mark.parametrize(("version", "dtype"), [(3, "int32"), (2, "int32"), (2, ">i4")])
def test_other_types_are_refused(tmp_path, version, dtype):
    with pytest.raises(TypeError, match="type is"):
        create(tmp_path, version, dtype)[:] = FIELD.astype(dtype)


def test_xarray(tmp_path):
    from kernlet.codecs.zarr import KernletCodec

    field = np.where(FIELD > 10, np.nan, FIELD)
    encoding = {"t": {"serializer": KernletCodec(abs=BOUND), "compressors": None}}
    xarray.Dataset({"t": (("y", "x"), field)}).to_zarr(tmp_path, encoding=encoding, zarr_format=3)
    back = xarray.open_zarr(tmp_path, chunks=None).t.values
    same(np.isnan(back), np.isnan(field))
    assert 0 < np.nanmax(np.abs(back.astype("float64") - field)) <= BOUND
