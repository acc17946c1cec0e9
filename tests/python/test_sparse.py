import dataclasses
import gzip
import io
import tarfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import scipy.special
import torch
from support import distance, normal, same, wide

import kernlet

KEPT = (normal(24, 32, seed=9) > 0.5) | np.eye(24, 32, dtype=bool)
A = normal(24, 32) * KEPT


def softmax(scores):
    return scipy.special.softmax(np.where(KEPT, scores, -np.inf), axis=-1)


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array", "lil_matrix", "bsr_array"])
@pytest.mark.parametrize("types", [("float64", "float64"), ("float64", "float32"), ("int64", "float16")])
def test_spmm_takes_scipy(kind, types):
    a = getattr(scipy.sparse, kind)((A * 10).astype(types[0]))
    for b in (normal(32, 5, dtype=types[1]), normal(32, dtype=types[1])):
        y = kernlet.spmm(a, b)
        assert y.dtype == b.dtype
        assert distance(y, a @ wide(b)) < 2 * np.finfo(b.dtype).eps


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("in_row", [3, 20, 70, None])
def test_spmv_on_rows_of_any_length(in_row, dtype):
    if in_row is None:
        a = scipy.sparse.diags_array([1.0, -2.0, 3.0], offsets=[-9, 0, 1], shape=(600, 600), format="csr", dtype=dtype)
    else:
        a = scipy.sparse.random_array((600, 600), density=in_row / 600, format="csr", dtype=dtype, rng=0)
    b = normal(1200, dtype=dtype)
    for vector in (b[:600], b[::2], np.broadcast_to(b[0], 600)):
        assert distance(kernlet.spmm(a, vector), a @ wide(vector)) < 10 * np.finfo(dtype).eps
    with pytest.raises(ValueError, match="expected 600 x 1"):
        kernlet.spmm(a, b)
    for array, at, value in ((a.indices, 700, -1), (a.indices, 700, 600), (a.indptr, 300, 0)):
        array[at], before = value, array[at]
        with pytest.raises(kernlet.BadDataError):
            kernlet.spmm(a, b[:600])
        array[at] = before


def test_scipy_gets_its_own_kind_back():
    a, b, pattern = normal(24, 8), normal(32, 8, seed=1), scipy.sparse.coo_matrix(A)
    scores = kernlet.sddmm(a, b, pattern, scale=0.5)
    assert type(scores) is scipy.sparse.csr_matrix
    assert distance(scores.toarray(), 0.5 * a @ b.T * KEPT) < 1e-6
    assert distance(kernlet.sparse_softmax(scores.astype("float64")).toarray(), softmax(0.5 * a @ b.T)) < 1e-6


def test_duplicates_of_scipy_are_summed_and_left_as_they_are():
    x = scipy.sparse.csr_array(([1.0, 2.0, 3.0], [1, 1, 0], [0, 3]), shape=(1, 2))
    same(kernlet.sparse_softmax(x).toarray(), [[0.5, 0.5]])
    assert x.nnz == 3


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_of_pytorch(device):
    a, b = torch.tensor(A, device=device), torch.randn(32, 8, device=device)
    assert distance(kernlet.spmm(a.to_sparse(), b), a @ b) < 1e-5
    assert distance(kernlet.sparse_softmax(a.to_sparse_csr()).to_dense(), softmax(A)) < 1e-5


@pytest.mark.parametrize("vector_length", [1, 2, 8])
def test_vectors(vector_length, own):
    a, b = kernlet.to_sparse(own(A), vector_length=vector_length), normal(2, 32, 5)
    assert type(a.values) is type(own(A))
    same(kernlet.to_dense(a), A)
    assert distance(kernlet.spmm(a, own(b)), A @ b) < 1e-5

    q, k, v = normal(2, 24, 16), normal(2, 32, 16, seed=1), normal(2, 32, 8, seed=2)
    wanted = softmax(q @ k.swapaxes(1, 2) / 4) @ v
    assert distance(kernlet.sparse_attention(own(q), own(k), own(v), a), wanted) < 1e-5
    scores = kernlet.sddmm(own(q), own(k), a)
    taken = np.broadcast_to(wide(a.values).reshape(-1, vector_length) != 0, scores.values.shape)
    for dtype, limit in (("float32", 1e-5), ("uint8", 1e-2)):
        probabilities = kernlet.sparse_softmax(scores, scale=0.25, mask=own(taken), dtype=dtype)
        if dtype == "uint8":
            probabilities = dataclasses.replace(probabilities, values=own(wide(probabilities.values).astype("float32")))
        assert distance(kernlet.spmm(probabilities, own(v)), wanted) < limit


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("vector_length", [1, 4])
def test_quantized_values(bits, vector_length, own):
    a = kernlet.to_sparse(scipy.sparse.csr_array(A), vector_length=vector_length, bits=bits, like=own(A))
    b = (normal(32, 5) * 30).astype("int8")
    assert a.nibbles == ("int4" if bits == 4 else None)
    assert 0 < distance(kernlet.to_dense(a), A) < 2.0 ** (1 - bits)
    assert distance(kernlet.spmm(a, own(b)), wide(kernlet.to_dense(a)) @ b) < 1e-5


def test_integers_are_exact():
    a, b = kernlet.to_sparse(np.full((1, 8), 32767, "int16")), np.full((8, 1), 32767, "int16")
    assert kernlet.spmm(a, b).tolist() == [[8 * 32767**2]]
    with pytest.raises(kernlet.BadDataError, match="i32"):
        kernlet.spmm(a, b, dtype="int32")


def test_pruning_and_masks(own):
    w = normal(16, 64, dtype="float16")
    assert np.count_nonzero(wide(kernlet.to_dense(kernlet.to_sparse(own(w), sparsity=0.75)))) == 256
    same(kernlet.to_dense(kernlet.to_sparse(own(w), mask=own(w > 0), vector_length=4)), w * (w > 0))
    a = kernlet.to_sparse(own(w), two_of_four=True, sparsity=0.5)
    dense = wide(kernlet.to_dense(a))
    assert (np.count_nonzero(dense.reshape(-1, 4), axis=1) == 2).all()
    assert distance(kernlet.spmm(a, own(w).T), dense @ wide(w).T) < 1e-3


def test_bad_matrices(own):
    a, b = kernlet.to_sparse(own(A)), own(normal(32, 5))
    with pytest.raises(kernlet.BadDataError):
        kernlet.spmm(dataclasses.replace(a, indices=a.indices + 30), b)
    with pytest.raises(kernlet.BadDataError):
        kernlet.spmm(dataclasses.replace(a, offsets=a.offsets * 2), b)
    for change in ({"shape": (25, 32)}, {"values": a.values[:5]}, {"vector_length": 3}, {"nibbles": "int4"}):
        with pytest.raises(ValueError, match=r"a\."):
            kernlet.spmm(dataclasses.replace(a, **change), b)
    with pytest.raises(TypeError, match="a is of type"):
        kernlet.spmm(own(A), b)
    with pytest.raises(ValueError, match="scale is 0"):
        kernlet.spmm(a, b, scale=0)


@pytest.mark.parametrize(
    "layout",
    [{"two_of_four": True, "sparsity": 0.5}, {"vector_length": 8, "sparsity": 0.8}, {"sparsity": 0.9}],
    ids=["2:4", "vectors", "csr"],
)
@pytest.mark.parametrize("values", [{}, {"bits": 8}, {"bits": 4}, {"bits": 4, "dtype": "int4"}])
def test_matmul_takes_a_sparse_weight(layout, values, own):
    w = kernlet.to_sparse(own(normal(37, 600, dtype="float16")), **layout, **values)
    dense, bias = wide(kernlet.to_dense(w)), normal(37, seed=2)
    for x in (normal(600, dtype="float16"), normal(2, 3, 600, dtype="float16"), normal(40, 600)):
        y = kernlet.matmul(own(x), w, own(bias))
        assert y.dtype == own(x).dtype
        assert distance(y, wide(x) @ dense.T + bias) < 1e-3
    assert kernlet.matmul(own(normal(0, 600)), w).shape == (0, 37)
    with pytest.raises(kernlet.UnsupportedError, match="takes no transpose"):
        kernlet.matmul(own(x), w, transpose=True)
    with pytest.raises(ValueError, match="end in 600"):
        kernlet.matmul(own(x[:, :9]), w)


def test_an_outlier_spoils_only_its_block_of_4_bit_values():
    w = normal(3, 700)
    w[:, 300] = 1000
    a = kernlet.to_sparse(w, two_of_four=True, sparsity=0.5, bits=4, dtype="int4")
    assert (a.values.shape, a.scales.shape) == ((3, 192), (3, 3))
    got, wanted = (
        kernlet.to_dense(a),
        kernlet.to_dense(kernlet.to_sparse(w, two_of_four=True, sparsity=0.5, dtype="float16")),
    )
    assert (
        max(distance(got[:, part], wanted[:, part]) for part in (slice(256), slice(256, 512), slice(512, 700))) < 0.12
    )
    with pytest.raises(ValueError, match=r"b.dtype is i8"):
        kernlet.spmm(a, np.ones((700, 2), "int8"))


def test_a_transpose_follows_new_values(own):
    a = kernlet.Sparse((3, 4), *map(own, (np.int32([0, 3, 3, 5]), np.int32([2, 0, 2, 3, 0]), normal(5))))
    turned = kernlet.transpose_sparse(a)
    same(turned.pattern.offsets, [0, 2, 2, 4, 5])
    same(turned.pattern.indices, [0, 2, 0, 0, 2])
    for values in (a.values, own(normal(5, seed=3))):
        wanted = wide(kernlet.to_dense(dataclasses.replace(a, values=values))).T @ normal(3, 2)
        assert distance(kernlet.spmm(turned.with_values(values), own(normal(3, 2))), wanted) < 1e-6
    with pytest.raises(kernlet.BadDataError):
        kernlet.transpose_sparse(dataclasses.replace(a, indices=a.indices + 1))
    with pytest.raises(ValueError, match="expected CSR"):
        kernlet.transpose_sparse(kernlet.to_sparse(own(A), vector_length=2))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(601, 601), (3, 70), (0, 5)])
@pytest.mark.parametrize("sizes", [(17, 0, 0), (0, 50, 0), (0, 0, 3), (5, 32, 9)])
def test_attention_masks(sizes, queries, keys, causal):
    window, block, first = sizes
    mask = kernlet.attention_mask(queries, keys, window=window, block=block, global_tokens=first, causal=causal)
    i, j = np.ogrid[keys - queries : keys, :keys]
    wanted = (abs(i - j) < window) | (i < first) | (j < first) | (i // block == j // block if block else False)
    same(kernlet.to_dense(mask), wanted & ((j <= i) | (not causal)))
    assert mask.values.any(1).all()


def test_a_mask_needs_a_pattern_or_causality():
    same(kernlet.to_dense(kernlet.attention_mask(9, causal=True)), np.tri(9))
    with pytest.raises(ValueError, match="pattern is empty"):
        kernlet.attention_mask(9)
    with pytest.raises(ValueError, match="window is -1"):
        kernlet.attention_mask(9, window=-1)


def test_packed_matrix_market_files(tmp_path):
    text = io.BytesIO()
    scipy.io.mmwrite(text, scipy.sparse.coo_array(A))
    text = text.getvalue()

    def archive(name, *members):
        with tarfile.open(tmp_path / name, "w:gz") as packed:
            for member in members:
                header = tarfile.TarInfo(member)
                header.size = len(contents := text if member.endswith(("a.mtx", "c.mtx")) else b"other")
                packed.addfile(header, io.BytesIO(contents))
        return tmp_path / name

    packed = gzip.compress(text)
    (tmp_path / "a.mtx.gz").write_bytes(packed)
    for path in (tmp_path / "a.mtx.gz", archive("a.tar.gz", "a/a_b.mtx", "a/notes.txt", "a/a.mtx")):
        assert distance(kernlet.to_dense(kernlet.Checkpoint(path)["weight"]), A) < 1e-7
    with pytest.raises(kernlet.BadDataError, match="several matrices"):
        kernlet.Checkpoint(archive("two.tgz", "a.mtx", "c.mtx"))
    for damaged in (packed[:-9], packed[:-6] + b"xx" + packed[-4:]):
        (tmp_path / "b.mtx.gz").write_bytes(damaged)
        with pytest.raises(kernlet.BadDataError, match="gzip data is damaged"):
            kernlet.Checkpoint(tmp_path / "b.mtx.gz")


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 30e9, reason="it needs a GPU with 30 GB free"
)
def test_more_than_2_to_the_31_entries_with_half_in_one_row():
    rows, columns, half = 1 << 16, 1 << 10, (1 << 30) + (1 << 20)
    lengths = torch.full((rows + 1,), half // rows, device="cuda")
    lengths[rows // 3] = half
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    indices = torch.zeros(2 * half, dtype=torch.int32, device="cuda")
    values = torch.zeros(2 * half, dtype=torch.float16, device="cuda")
    last = offsets[1:] - 1
    indices[last], values[last], values[offsets[:-1]] = (torch.arange(rows + 1, device="cuda") % columns).int(), 2, 1
    a = kernlet.Sparse((rows + 1, columns), offsets, indices, values)
    for length in (1, 8):
        b = torch.randint(-9, 9, (columns, length), device="cuda").half()
        same(kernlet.spmm(a, b), b[0] + 2 * b[indices[last]])
    left = torch.randint(-9, 9, (rows + 1, 8), device="cuda").half()
    same(kernlet.sddmm(left, b, a).values[last], (left * b[indices[last]]).sum(1))
    indices[-1] = columns
    with pytest.raises(kernlet.BadDataError, match=str(2 * half - 1)):
        kernlet.spmm(a, b)
