"""The tiled attention kernels against attention's pieces in float64: on a card, and emulated for several cards."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from mirrored import config, tree
from mirrored.backends.cuda import libraries
from mirrored.backends.cuda.handwritten import attention as kernels
from mirrored.backends.numpy import backend as numpy_backend
from mirrored.graph import attention, custom, dtypes
from mirrored.graph.elementwise import cast, uniform
from mirrored.graph.shapes import reshape
from mirrored.graph.tensor import constant
from mirrored.tape import GradientTape
from tests.backends.test_cuda_kernels import TOLERANCE, assert_close
from tests.emulator import COMPILER, Emulator
from tests.helpers import compiled

TURING, AMPERE, HOPPER = (7, 5), (8, 6), (9, 0)


@dataclass(frozen=True)
class Case:
    """Masks and the bias are given by the axes that they have, of "bhqk"."""

    queries: int = 70
    keys: int = 70
    batch: int = 2
    heads: int = 2
    key_heads: int = 2
    size: int = 64
    value_size: int | None = None
    dtype: str = "float16"
    causal: bool = False
    window: int | None = None
    masks: tuple[str, ...] = ()
    bias: str | None = None
    soft_cap: float | None = None
    dropout: float = 0.0
    blind_looks_everywhere: bool = False
    joined: str = ""  # whether one tensor holds the queries, keys and values: as "heads", or "interleaved"
    scale: float | None = None

    def shape(self, axes):
        sizes = self.batch, self.heads, self.queries, self.keys
        return tuple(size if axis in axes else 1 for axis, size in zip("bhqk", sizes, strict=True))

    def mask(self, rng, axes):
        """Random, or else a window, or padding that grows from one row of the batch to the next."""
        batch, _, query, key = np.ogrid[tuple(map(slice, self.shape("bhqk")))]
        if axes == "window":
            return abs(query - key) < 20
        if axes.startswith("padded"):
            position, length = (key, self.keys) if axes.endswith("keys") else (query, self.queries)
            return position < length // (1 + 3 * batch)
        return rng.random(self.shape(axes)) < 0.7

    def taken_apart(self, x):
        if self.joined == "heads":
            return custom.split(x, [self.heads, self.key_heads, self.key_heads], 2)
        return [reshape(part, x.shape[:4]) for part in custom.split(x, [1, 1, 1], 4)]

    def run(self, dtype, **where):
        """The result and all gradients, computed in that dtype from numbers that this case's dtype can hold."""
        rng = np.random.default_rng(self.queries)
        shapes = [(self.queries, self.heads, self.size), (self.keys, self.key_heads, self.size)]
        shapes.append((self.keys, self.key_heads, self.value_size or self.size))
        arrays = [rng.normal(size=(self.batch, *shape)).astype(dtypes.to_numpy(self.dtype)) for shape in shapes]
        if self.joined:
            arrays = [np.concatenate(arrays, 2) if self.joined == "heads" else np.stack(arrays, -1)]
        masks = tuple(constant(self.mask(rng, axes)) for axes in self.masks)
        bias = [] if self.bias is None else [rng.normal(size=self.shape(self.bias)).astype("float32")]
        options = {name: getattr(self, name) for name in ("window", "soft_cap", "dropout", "blind_looks_everywhere")}
        options |= {"masks": masks, "random_key": constant(5, "int64")}

        def with_gradients(*xs):
            shared = [constant(x, dtypes.widened(dtype)) for x in bias]
            with GradientTape() as tape:
                qkv = self.taken_apart(*xs) if self.joined else xs
                scale = self.scale or self.size**-0.5
                y = attention.attention(*qkv, scale, self.causal, bias=next(iter(shared), None), **options)
            weights = cast(uniform(constant(1, "int64"), y.shape) - 0.5, self.dtype)
            return y, tape.gradient(y, [*xs, *shared], cast(weights, dtype))

        return tree.flatten(compiled(with_gradients, *(x.astype(dtypes.to_numpy(dtype)) for x in arrays), **where))

    def check(self, tolerance=None, **where):
        got = self.run(self.dtype, **where)
        for number, (a, b) in enumerate(zip(got, self.run("float64"), strict=True)):
            limit = (tolerance or TOLERANCE[self.dtype]) * np.abs(b).max()
            np.testing.assert_allclose(a.astype("float64"), b, rtol=0, atol=limit, err_msg=f"result {number}")
        return got


PADDED = ("padded keys", "padded queries")
CASES = {
    "plain": Case(joined="heads"),
    "interleaved": Case(20, 20, size=8, joined="interleaved"),
    "causal": Case(150, 150, causal=True, dtype="bfloat16"),
    "causal-more-keys": Case(40, 140, causal=True, size=32),
    "causal-more-queries": Case(140, 40, causal=True, size=48, value_size=24),
    "padded": Case(140, 140, masks=PADDED, dropout=0.1, joined="heads"),
    "blind": Case(140, 140, masks=PADDED, causal=True, blind_looks_everywhere=True, size=16),
    "blind-with-bias": Case(masks=("bq", "hk"), bias="hqk", dropout=0.3, blind_looks_everywhere=True, size=8),
    "window-as-a-mask": Case(200, 200, batch=1, masks=("window",), size=32),
    "window": Case(300, 280, batch=1, window=100, size=8, dropout=0.1),
    "causal-window": Case(200, 200, window=30, causal=True, masks=("padded keys",), size=8),
    "blind-past-a-window": Case(200, 70, batch=1, window=9, blind_looks_everywhere=True, size=8),
    "shared-heads": Case(heads=6, masks=("bhqk",), causal=True, dropout=0.5, size=40),
    "key-bias": Case(50, 90, heads=4, bias="bk", soft_cap=2.0, size=32, dtype="bfloat16"),
    "pair-bias": Case(90, 50, batch=3, bias="qk", soft_cap=2.0, causal=True, size=32),
    "whole-bias": Case(33, 65, bias="bhqk", size=16),
    "odd-sizes": Case(37, 45, size=5, value_size=3, dropout=0.2, scale=-0.4),
    "short": Case(9, 21, batch=3, dropout=0.2, masks=("bk",), size=24),
    "too-long-for-a-reserve": Case(40, 1030, batch=1, dropout=0.1, size=8),
    "long": Case(1100, 1100, key_heads=1, size=8, dropout=0.1, window=70),
    "heads-of-80": Case(batch=1, size=80, causal=True),
    "heads-of-128": Case(batch=1, size=128, dropout=0.1),
    "heads-of-256": Case(batch=1, key_heads=1, size=256, dropout=0.1, masks=("bk",), bias="hk"),
    "float32": Case(dtype="float32", masks=PADDED, dropout=0.1, bias="hqk", size=32),
    "float32-odd": Case(20, 31, dtype="float32", causal=True, size=7),
    "float32-wide": Case(40, 40, batch=1, dtype="float32", size=160, dropout=0.1),
}
# Each card has other instructions and another amount of shared memory.
EMULATED = [(name, HOPPER) for name in CASES if name != "long"]
EMULATED += [(name, AMPERE) for name in ("causal", "shared-heads", "heads-of-256", "float32")]
EMULATED += [(name, TURING) for name in ("padded", "heads-of-128")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("emulator")


@pytest.fixture
def emulate(folder, monkeypatch):
    """Call it with a compute capability, to have the NumPy back end run attention as such a card would."""
    if not COMPILER:
        pytest.skip("it needs g++")

    def start(capability):
        emulator, usual = Emulator(folder, capability), numpy_backend.bind

        def has_kernel(_, node):
            is_attention = node.op in (attention.ATTENTION, attention.ATTENTION_GRAD)
            return kernels.fits(node, capability) if is_attention else node.op.evaluate is not None

        def bind(instruction, *rest):
            return (emulator.bind if instruction.op in ("attention", "attention_grad") else usual)(instruction, *rest)

        monkeypatch.setattr(numpy_backend.NumpyBackend, "has_kernel", has_kernel)
        monkeypatch.setattr(numpy_backend, "bind", bind)
        return emulator

    return start


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "capability"), EMULATED, ids=[f"{n}-sm{a}{b}" for n, (a, b) in EMULATED])
def test_an_emulated_kernel_matches_the_pieces(emulate, name, capability):
    emulator = emulate(capability)
    CASES[name].check()
    assert {"attention", "attention_query_grad", "attention_key_grad"} <= emulator.launched


def test_emulated_replicas_draw_for_their_own_rows_and_share_a_bias(emulate):
    emulator = emulate(HOPPER)
    Case(40, 40, batch=3, key_heads=1, size=8, masks=("padded keys",), bias="qk", dropout=0.3).check(count=2)
    assert "attention_bias_grad" in emulator.launched


@pytest.mark.kernels
def test_rows_take_turns_to_add_to_a_shared_bias(emulate, monkeypatch):
    emulate(HOPPER)
    monkeypatch.setattr(kernels, "BUSY_BLOCKS", 2)
    Case(40, 40, batch=5, size=8, bias="hqk", masks=("bk",)).check()


@pytest.mark.kernels
@pytest.mark.parametrize("room", [0, 2 * 2 * 128**2 // 8], ids=["none", "two-rows"])
def test_with_no_reserve_the_gradient_draws_again_in_the_room_that_it_has(emulate, monkeypatch, room):
    emulate(HOPPER)
    monkeypatch.setattr(attention, "_RESERVED_LENGTHS", range(0))
    monkeypatch.setattr(kernels, "_MOST_SCRATCH_RESERVE_BYTES", room)
    Case(70, 40, batch=3, key_heads=1, size=8, bias="bqk", dropout=0.3).check()


@pytest.fixture
def without_cudnn(monkeypatch):
    monkeypatch.setattr(libraries, "_cudnn_wins", lambda *_: False)


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.kernels), pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels_backend(request):
    """A back end on which our kernels run."""
    if request.param == "cpu":
        request.getfixturevalue("emulate")(HOPPER)
    return request.param


@pytest.mark.parametrize("swamping", [-1e9, np.finfo("float32").min])
def test_a_bias_that_swamps_a_whole_row_gives_equal_weights(kernels_backend, rng, swamping):
    q, k, v = rng.normal(size=(3, 1, 40, 1, 8)).astype("float16")

    def attend(q, k, v):
        with GradientTape() as tape:
            y = attention.attention(q, k, v, 0.3, bias=constant(np.full((1, 1, 40, 40), swamping, "float32")))
        return y, tape.gradient(y, v, q)

    means = [np.broadcast_to(x.mean(1, "float32", keepdims=True), x.shape).astype("float16") for x in (v, q)]
    assert_close(compiled(attend, q, k, v, backend=kernels_backend), means)


@pytest.mark.parametrize("operand", range(4))
def test_an_overflow_reaches_the_gradients(kernels_backend, rng, operand):
    arrays = rng.normal(size=(4, 1, 40, 1, 8)).astype("float16")
    arrays[operand, 0, 7] = np.inf

    def gradients(q, k, v, dy):
        with GradientTape() as tape:
            y = attention.attention(q, k, v, 0.3, True)
        return tape.gradient(y, [q, k], dy)

    assert not any(np.isfinite(g).all() for g in compiled(gradients, *arrays, backend=kernels_backend))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_the_pieces(without_cudnn, name):
    CASES[name].check(backend="gpu")


@pytest.mark.gpu
def test_float32_may_use_tf32(without_cudnn):
    config.set_tf32(True)
    CASES["float32"].check(TOLERANCE["float16"], backend="gpu")  # which has as many digits


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "padded", "blind-with-bias"])
def test_a_full_card_repeats_bit_for_bit_and_agrees_with_two_replicas(without_cudnn, name):
    case = replace(CASES[name], batch=9, heads=8, key_heads=8, queries=300, keys=300)
    for first, second in zip(case.check(backend="gpu"), case.run(case.dtype, backend="gpu"), strict=True):
        np.testing.assert_array_equal(first, second)
    case.check(backend="gpu", count=2)
