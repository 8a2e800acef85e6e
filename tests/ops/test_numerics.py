"""Special functions, searching, scattering, Fourier transforms and linear algebra, against NumPy and SciPy."""

import numpy as np
import pytest

import mirrored
from mirrored import ops, random, tree
from mirrored.backends.numpy.backend import NumpyBackend
from mirrored.graph import fourier
from tests.cluster import jobs
from tests.graph.test_gradients import assert_gradient
from tests.helpers import compiled, program_of

scipy = pytest.importorskip("scipy")


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(tree.flatten(found), tree.flatten(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.asarray(a), b, rtol=tolerance, atol=tolerance)


def parts(z):
    return z.real, z.imag


def definite(x):
    return x @ ops.swapaxes(x, -1, -2) + ops.eye(x.shape[-2], dtype=ops.dtype(x))


@pytest.fixture
def x(rng):
    return rng.normal(size=(5, 4, 6)).astype("float32")


@pytest.fixture
def without_libraries(monkeypatch):
    """The CPU takes the ways that a GPU takes."""
    names = {"dft", "solve", "slogdet", "cholesky", "eigh", "qr", "svd", "lu_factor"}
    monkeypatch.setattr(NumpyBackend, "has_kernel", lambda self, node: node.op.name not in names)


EDGES = np.array([-1, -0.5, 0, 0, 2], "float32")
LIKE_NUMPY = {
    "functions": lambda m, x: [m.arcsinh(x), m.arccosh(x * x + 1), m.sinc(m.round(x, 1)), m.i0(9 * x)],
    "steps": lambda m, x: [m.heaviside(m.round(x), 0.5), m.logaddexp2(90 * x, x), m.rot90(x, 3, (2, 1))],
    "products": lambda m, x: [m.cross(x[..., :3], x[..., 3:]), m.inner(x, EDGES[:3].repeat(2)), m.kron(x, EDGES)],
    "medians": lambda m, x: [m.median(x, (1, 2)), m.median(x, -1, keepdims=True), m.percentile(x, 30, 1)],
    "bins": lambda m, x: [m.digitize(m.round(x), EDGES), m.digitize(x, EDGES[::-1]), m.isin(m.round(x), EDGES)],
    "searches": lambda m, x: [m.searchsorted(EDGES, m.round(x), side) for side in ("left", "right")],
}


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_rows_stay_on_their_replicas(backend, name, x):
    def function(x):
        return LIKE_NUMPY[name](ops, x)

    assert_close(compiled(function, x, backend=backend, count=3), LIKE_NUMPY[name](np, x))
    copies = [i for i in program_of(function, x, count=3).instructions if i.op == "copy"]
    assert all(copy.inputs[0].replica == copy.outputs[0].replica for copy in copies)


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantiles(method, x):
    x[0, 0, 0], shares = np.nan, [[0, 0.3], [0.5, 1]]
    assert_close(ops.quantile(x, shares, (0, 2), method), np.quantile(x, shares, (0, 2), method=method))


@pytest.mark.parametrize(
    ("name", "reference", "values"),
    [
        ("erfc", "erfc", np.linspace(-4, 9, 200)),
        ("erfinv", "erfinv", np.r_[np.linspace(-1, 1, 201), 1 - np.logspace(-7, -1, 30), 1.5]),
        ("lgamma", "gammaln", np.r_[np.linspace(-7.1, 30, 200), 0, -3, 1e-9, 1e20, np.inf]),
        ("i0", "i0", np.linspace(-88, 88, 50)),
    ],
)
def test_special_functions(name, reference, values):
    values = values.astype("float32")
    expected = getattr(scipy.special, reference)(values.astype("float64"))
    np.testing.assert_allclose(getattr(ops, name)(values), expected, rtol=1e-5, atol=0 if name == "erfc" else 3e-7)


def test_the_incomplete_gamma_function():
    a, x = np.float32([0.01, 0.5, 3, 40, 1000])[:, None], np.float32([0, 1e-3, 1, 35, 990, 1100, 1e9, np.inf])
    assert_close(ops.gammainc(a, x), scipy.special.gammainc(a, x), 1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int32", "int64"])
def test_bits(backend, dtype, rng):
    a, b = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 70), dtype, endpoint=True)
    places = (np.arange(70) % np.iinfo(dtype).bits).astype(dtype)

    def function(a, b, n):
        logic = [f(a, b) for f in (ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor)]
        return [*logic, ops.bitwise_not(a), ops.left_shift(a, n), ops.right_shift(a, n)]

    expected = [a & b, a | b, a ^ b, ~a, a << places, a >> places]
    for found, wanted in zip(compiled(function, a, b, places, backend=backend), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    ("reduction", "join"),
    [(None, None), ("add", np.add), ("max", np.maximum), ("min", np.minimum), ("mul", np.multiply)],
)
def test_scattering(backend, reduction, join, x, rng):
    places, updates = rng.integers(-2, 4, (13, 2), "int32"), rng.normal(size=(13, 6)).astype("float32")
    expected = x.copy()
    for place, update in zip(places, updates, strict=True):
        expected[tuple(place)] = join(expected[tuple(place)], update) if join else update
    found = compiled(lambda *given: ops.scatter_update(x, *given, reduction), places, updates, backend=backend, count=2)
    assert_close(found, expected)


def test_segments_that_are_empty_or_out_of_range():
    assert ops.segment_max([1.0, 5, 3, 9], [2, -1, 2, 7], 3).tolist() == [-np.inf, -np.inf, 3]
    assert ops.segment_prod([2, 5, 3], [1, 0, 1], 3).tolist() == [5, 6, 1]


def test_counting(backend, rng):
    ids = rng.integers(0, 6, (4, 9), "int32")
    assert_close(ops.bincount(ids[0], ids[1] / 2), np.bincount(ids[0], ids[1] / 2))
    found = compiled(lambda ids: ops.bincount(ids, minlength=7), ids, backend=backend, count=3)
    assert_close(found, np.stack([np.bincount(row, minlength=7) for row in ids]))
    with pytest.raises(ValueError, match="`minlength` must exceed"):
        compiled(lambda ids: ops.bincount(ids, minlength=3), ids, backend=backend)


@pytest.mark.parametrize("length", [1, 2, 5, 6])
def test_associative_scan(length, x):
    x = x[..., :length]
    assert_close(ops.associative_scan(ops.add, x, axis=-1), np.cumsum(x, -1))
    later = ops.associative_scan(lambda a, b: {"v": b["v"] * 0 + a["v"]}, {"v": x}, reverse=True, axis=2)
    assert_close(later["v"], np.broadcast_to(x[..., -1:], x.shape))


def test_map(x):
    assert_close(compiled(lambda x: ops.map(lambda row: [ops.sum(row), row[0]], x), x), [x.sum((1, 2)), x[:, 0]])


def transforms(x):
    pair = x, x * x
    return ops.fft(pair), ops.fft2(pair), ops.ifft2(pair), ops.rfft(x, 9), ops.irfft(pair), ops.irfft(pair, 7)


def algebra(x):
    a = x[..., :4]
    return ops.solve(a, x), ops.solve(a, x[..., 5]), ops.slogdet(a), ops.det(a * 0), ops.cholesky(definite(x))


@pytest.mark.parametrize("has_libraries", [True, False])
def test_transforms_and_algebra_by_either_way(backend, has_libraries, x, request):
    if not has_libraries:
        request.getfixturevalue("without_libraries")
    z, a = x + 1j * x * x, x[..., :4]
    expected = [parts(f(z)) for f in (np.fft.fft, np.fft.fft2, np.fft.ifft2)]
    expected += [parts(np.fft.rfft(x, 9)), np.fft.irfft(z), np.fft.irfft(z, 7)]
    assert_close(compiled(transforms, x, backend=backend, count=3), expected)
    expected = [np.linalg.solve(a, x), np.linalg.solve(a, x[..., 5:])[..., 0], np.linalg.slogdet(a), np.zeros(5)]
    assert_close(compiled(algebra, x, backend=backend, count=3), [*expected, np.linalg.cholesky(definite(x))], 1e-4)


@pytest.mark.parametrize("length", [257, 600, 1024])
def test_long_transforms_as_products(length, rng):
    a, b = rng.normal(size=(2, 3, length))
    found = fourier.DFT.decomposition(ops.cast(np.stack([a, b], -1), "float64"), sign=-1)
    assert_close(found, np.stack(parts(np.fft.fft(a + 1j * b)), -1), 1e-9)


@pytest.mark.parametrize(("length", "dtype", "tolerance"), [(65_537, "float32", 1e-5), (6_000, "float64", 1e-12)])
def test_a_long_transform_of_any_length(backend, length, dtype, tolerance, rng):
    """As products, the prime length would take a matrix of 34 GB."""
    a, b = (rng.normal(size=(2, 3, length)) / length**0.5).astype(dtype)
    found = compiled(lambda a, b: ops.fft((a, b)), a, b, backend=backend, count=2)
    assert_close(found, parts(np.fft.fft(a + 1j * b.astype("float64"))), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70, 70), (3, 70, 66), (3, 66, 70)])
def test_cusolver_factorizes_on_the_card(shape, rng, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setattr("mirrored.backends.branching._read", None)  # through which NumPy would get the matrices

    def function(x):
        square = definite(x)
        (u, s, vh), (q, r), (w, v) = ops.svd(x, False), ops.qr(x, "complete"), ops.eigh(square)
        rebuilt = u * s[..., None, :] @ vh, q @ r, v * w[..., None, :] @ ops.swapaxes(v, -1, -2)
        return rebuilt, s, w, ops.solve(square, x), ops.slogdet(square), ops.cholesky(square), ops.lu_factor(x)

    x = rng.normal(size=shape)
    with mirrored.device("cpu"):
        expected = function(ops.cast(x, "float64"))
    assert_close(compiled(function, x, backend="gpu", count=2), expected, 1e-8)


@pytest.mark.parametrize(("function", "size"), [(ops.pinv, 3), (ops.inv, 65)])
def test_what_a_gpu_has_no_kernel_for_goes_to_the_host(function, size, machine, rng):
    a = (rng.normal(size=(3, size, size)) + size * np.eye(size)).astype("float32")
    machine(2, computes=True)
    assert_close([compiled(lambda a: function(2 * a) * 2, a, backend="gpu", count=2)], [np.linalg.inv(a)])


def factorize_in_a_cluster():
    NumpyBackend.has_kernel = lambda self, node: node.op.name != "svd"  # as on a GPU
    x = np.random.default_rng(0).normal(size=(3, 4, 5)).astype("float32")
    with mirrored.MultiWorkerMirroredStrategy():
        return np.array(mirrored.function(lambda x: ops.sum(ops.pinv(x), 0))(x)), np.linalg.pinv(x).sum(0)


def test_workers_all_take_the_first_ones_factorization(tmp_path):
    (first, expected), (second, _) = jobs.launch(2, factorize_in_a_cluster, folder=tmp_path).results
    np.testing.assert_array_equal(first, second)
    assert_close(first, expected)


def test_factorizations(x):
    def function(x):
        return ops.svd(x, False), ops.qr(x), ops.eigh(definite(x)), ops.pinv(x), ops.lu_factor(x[..., :4])

    lu = [np.stack(each) for each in zip(*map(scipy.linalg.lu_factor, x[..., :4]), strict=True)]
    expected = np.linalg.svd(x, False), np.linalg.qr(x), np.linalg.eigh(definite(x)), np.linalg.pinv(x), lu
    assert_close(compiled(function, x, count=3), expected, 1e-4)
    a = x[0, :, :4]
    assert_close(ops.lstsq(x[0].T, x[1, 0]), np.linalg.lstsq(x[0].T, x[1, 0])[0])
    assert_close([ops.matrix_power(a, n) for n in (0, 5, -2)], [np.linalg.matrix_power(a, n) for n in (0, 5, -2)], 1e-4)
    assert_close(ops.solve_triangular(a, x[1]), scipy.linalg.solve_triangular(a, x[1]), 1e-4)
    assert_close(ops.cholesky_inverse(ops.cholesky(definite(a), True), True), np.linalg.inv(definite(a)))
    assert int(ops.matrix_rank(np.outer(a[0], a[1]))) == 1
    for order in ("nuc", 1, -1, 2, -2, np.inf):
        assert_close(ops.norm(x, order, (2, 0), True), np.linalg.norm(x, order, (2, 0), True))


def test_a_bad_matrix_in_a_step_spoils_only_its_own_result(backend, rng):
    a = rng.normal(size=(3, 65, 65)).astype("float32")
    for value in (0, np.nan):
        a[1] = value
        inverse, sizes = compiled(lambda a: (ops.inv(a), ops.svd(a, compute_uv=False)), a, backend=backend, count=2)
        assert np.isfinite(inverse).all((1, 2)).tolist() == [True, False, True]
        assert np.isfinite(sizes).all(1).tolist() == [True, value == 0, True]
    with pytest.raises(ValueError, match="positive definite"):
        compiled(ops.cholesky, -np.eye(65, dtype="float32"), backend=backend)


def test_a_bad_matrix_spoils_only_its_own_result(x):
    a = x[..., :4].copy()
    a[1], a[2] = 0, np.nan
    assert np.isfinite(ops.inv(a)).all((1, 2)).tolist() == [True, False, False, True, True]
    assert np.isfinite(ops.svd(a, compute_uv=False)).all(1).tolist() == [True, True, False, True, True]
    with pytest.raises(ValueError, match="positive definite"):
        compiled(ops.cholesky, -definite(x).numpy())


@pytest.mark.parametrize(("window", "center"), [("hann", True), ("hamming", False), (None, True)])
def test_the_short_time_transform_and_its_inverse(window, center, rng):
    signal, options = rng.normal(size=(2, 64)).astype("float32"), {"window": window, "center": center}
    spectrum = ops.stft(signal, 16, 4, 16, **options)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(signal, [(0, 0), (8 * center,) * 2], "reflect"), 16, 1)
    assert_close(spectrum, parts(np.fft.rfft(frames[:, ::4] * scipy.signal.get_window(window or "boxcar", 16))))
    assert_close(ops.istft(spectrum, 16, 4, 16, **options), signal)


GRADIENTS = {
    "fft": (lambda x: ops.irfft(ops.fft((x, x * x))), [(2, 5)]),
    "solve": (ops.solve, [(2, 3, 3), (2, 3, 2)]),
    "det": (ops.det, [(2, 3, 3)]),
    "cholesky": (lambda x: ops.cholesky(definite(x)), [(2, 3, 3)]),
    "eigh": (lambda x: ops.eigh(x)[0][..., None, :] * ops.eigh(x)[1] ** 2, [(2, 3, 3)]),
    "qr": (lambda x: ops.concatenate(ops.qr(x), -2), [(2, 4, 3)]),
    "tall svd": (lambda x: ops.concatenate([ops.ravel(y) ** 2 for y in ops.svd(x, False)]), [(2, 4, 3)]),
    "wide svd": (lambda x: ops.concatenate([ops.ravel(y) ** 2 for y in ops.svd(x, False)]), [(2, 4)]),
    "pinv": (ops.pinv, [(2, 4, 3)]),
    "special": (lambda x: ops.erfinv(ops.tanh(x)) + ops.erfc(2 * x) + ops.arcsinh(x) + ops.lgamma(x), [(9,)]),
    "median": (lambda x: ops.median(x, 1), [(3, 4)]),
    "scatter": (lambda x, u: ops.scatter_update(x, [[0], [2], [0]], u, "mul"), [(4, 2), (3, 2)]),
    "ctc": (lambda x: ops.ctc_loss([[1, 1], [2, 0]], x, [2, 1], [4, 3]), [(2, 4, 3)]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name, rng):
    assert_gradient(*GRADIENTS[name], rng)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("gamma", (0.2,)), ("gamma", (7,)), ("beta", (0.5, 3)), ("binomial", (9, 0.3)), ("binomial", (5000, 0.9))],
)
def test_distributions(name, parameters):
    draws = np.array(getattr(random, name)((4000,), *parameters, seed=1))
    levels = np.quantile(draws, [0.05, 0.3, 0.5, 0.7, 0.95], method="lower")
    expected = getattr(scipy.stats, name.replace("binomial", "binom")).cdf(levels, *parameters)
    np.testing.assert_allclose((draws[:, None] <= levels).mean(0), expected, atol=0.025)


def test_draws_do_not_depend_on_the_replicas(backend, x):
    def function(x):
        return random.gamma(x.shape, x * x + 0.1, seed=3), random.binomial(x.shape, 3, ops.sigmoid(x), seed=3)

    assert_close(compiled(function, x, backend=backend, count=3), function(ops.array(x)))
