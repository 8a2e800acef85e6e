"""Small functions that between them reach every CUDA kernel, each with random operands."""

from functools import partial

import numpy as np

from mirrored import ops
from mirrored.graph import (
    attention,
    convolution,
    custom,
    dtypes,
    elementwise,
    indexing,
    matmul,
    normalization,
    pcg,
    pooling,
    shapes,
    sorting,
)
from mirrored.graph.elementwise import apply, cast
from mirrored.graph.primitive import PRIMITIVES
from mirrored.graph.reductions import all_finite, max_abs, reduce
from mirrored.graph.tensor import constant
from mirrored.graph.trace import emit
from mirrored.graph.window import Window
from mirrored.tape import GradientTape

FLOATS = ("float32", "float16", "bfloat16")
BINARY = "add subtract multiply divide floor_divide mod power maximum minimum arctan2".split()  # noqa: SIM905
BINARY += "equal not_equal less less_equal greater greater_equal logical_and logical_or".split()  # noqa: SIM905
ELEMENTWISE = {name for name, op in PRIMITIVES.items() if op.is_elementwise} - {"store"}
UNARY = sorted(ELEMENTWISE - {*BINARY, "where", "cast", "broadcast", "uniform"})

CASES = {}


def case(name, function, *specs):
    """A spec is (shape, dtype), or a function of a random generator."""
    CASES[name] = function, specs


def operands(name):
    rng = np.random.default_rng(len(name))

    def draw(shape, dtype):
        values = rng.normal(size=shape) if dtypes.is_float(dtype) else rng.integers(-9, 10, shape)
        return np.asarray(values).astype(dtypes.to_numpy(dtype))

    return [spec(rng) if callable(spec) else draw(*spec) for spec in CASES[name][1]]


def with_gradients(function):
    """The result, and the gradients of a weighted sum of it."""

    def both(*xs):
        with GradientTape() as tape:
            y = function(*xs)
        weights = elementwise.uniform(constant(1, "int64"), y.shape)
        return y, [g for g in tape.gradient(y, xs, weights) if g is not None]

    return both


for dtype in (*FLOATS, "float64", "int32", "int64"):
    case(f"unary-{dtype}", lambda x: [apply(op, x) for op in UNARY], ((37, 24), dtype))
    case(f"binary-{dtype}", lambda a, b: [apply(op, a, abs(b) + 1) for op in BINARY], ((37, 24), dtype), ((24,), dtype))
    case(f"casts-{dtype}", lambda x: [cast(abs(x), to) for to in dtypes.ITEMSIZE], ((5, 16), dtype))
case("negative-divisors", lambda a, b: (a // b, a % b, (a * 1.5) // b, (a * 1.5) % b), *[((300,), "int32")] * 2)
case("where", lambda a, b: elementwise.where(a > b, a, 2 * b), ((7, 1, 8), "float16"), ((5, 1), "float16"))
case("uniform", lambda key: elementwise.uniform(key, (33, 5, 64)), ((), "int64"))
for dtype, part in (("float32", range(600_001)), ("float16", range(2**33 + 1, 2**33 + 700))):
    drawn = {"seed": 2**63 + 5, "part": part, "scale": 0.3, "offset": -0.1, "dtype": dtype}
    case(f"pcg-{dtype}", lambda x, drawn=drawn: emit(pcg.PCG_UNIFORM, [], **drawn), ((), "int32"))
case("large-pointwise", lambda x: x * 2 + 1, ((1201, 1003), "float32"))
for shape in (1201, 1001), (230, 5002):
    case(
        f"odd-rows-{shape[1]}",
        lambda x, b: x[:, 2:] * 2 + b,
        ((shape[0], shape[1] + 2), "float16"),
        (shape[1:], "float16"),
    )
case("many-tasks", lambda *xs: [x * 3 for x in xs], *[((3 + 40 * n, 8), "float32") for n in range(30)])
case("views", lambda x: x[2:, ::-2, 3:11] * 2 + shapes.transpose(x, (1, 0, 2))[:3, :5, :8], ((5, 9, 16), "float16"))
case("pad", lambda x: shapes.pad(x, (9, 12), [range(1, 7, 2), range(2, 10)], -2), ((3, 8), "float32"))
case("concatenate", lambda a, b: shapes.concatenate([a, b, a], 1), ((6, 8), "float16"), ((6, 3), "float16"))
for dtype in FLOATS:
    turn = partial(shapes.transpose, order=(3, 0, 1, 2))
    case(f"transpose-{dtype}", lambda x, turn=turn: cast(turn(x), "float32"), ((3, 3, 45, 70), dtype))
for shape in (3, 132, 72), (3, 70, 134):
    case(f"transpose-{shape[1]}", lambda x: shapes.transpose(x, (0, 2, 1)), (shape, "float16"))
case("transpose-slice", lambda x: shapes.transpose(x[:, 1:, :76], (0, 2, 1)), ((3, 133, 80), "float16"))
case("transpose-apart", lambda x: shapes.transpose(x[..., ::-1, :], (2, 3, 0, 1)), ((5, 70, 3, 36), "float32"))
case("transpose-reversed", lambda x: shapes.transpose(x, (3, 2, 1, 0)), ((68, 3, 5, 36), "float16"))
case("transpose-stack", lambda x: shapes.transpose(x, (0, 2, 1)), ((5, 100, 37), "int32"))


def _reductions(x, axes):
    factors = elementwise.where(x > 3.5, 2.0, elementwise.where(x < -3.5, 0.5, apply("sign", x)))  # exact in any order
    return [reduce(op, x, axes) for op in ("sum", "max", "min")], reduce("prod", factors, axes)


for shape, axes in [
    ((100, 10), 1),
    ((70, 512), 1),
    ((3, 5000), 1),
    ((2, 300_000), 1),
    ((700, 301), None),
    ((5,), 0),
    ((20_000, 64), 0),
    ((3000, 10), 0),
    ((9000, 4), 0),
    ((300, 4096), 0),
    ((3, 777), 0),
    ((16, 100, 24), 1),
    ((12, 7, 40), (0, 2)),
    ((6, 5, 4, 8), (0, 2)),
]:
    for dtype in ("float32", "float16"):
        function = _reductions if dtype == "float32" else partial(reduce, "sum")
        case(f"reduce-{shape}-{axes}-{dtype}", lambda x, f=function, axes=axes: f(x, axes), (shape, dtype))
for dtype in ("int32", "int64", "float64", "bool"):
    case(f"reduce-{dtype}", lambda x: [reduce(op, x, a) for op in ("sum", "max") for a in (0, 1)], ((2000, 9), dtype))


def _normalize(x, scale, offset, axes):
    return normalization.normalize(x, axes, scale, offset, 1e-3)[0]


for dtype in ("float32", "float16"):
    for shape in ((33, 10), (4, 3, 1000), (2, 9000)):
        case(f"softmax-{shape}-{dtype}", with_gradients(normalization.softmax), (shape, dtype))
    for shape, axes in (((40, 9, 9, 32), (0, 1, 2)), ((50, 6), 0), ((8, 20, 256), 2), ((4, 6, 5, 8), (1, 3))):
        function, weight = with_gradients(partial(_normalize, axes=axes)), (shape[-1:], "float32")
        case(f"normalize-{shape}-{dtype}", function, (shape, dtype), weight, weight)


def _residual_norm(x, skip, bias, scale, offset):
    """On a GPU the gradients of the three weights are summed by the kernel that goes along the rows."""
    return _normalize(x + bias + skip, scale, offset, -1)


for shape, dtype in ((3, 471, 768), "float16"), ((11_000, 100), "float32"), ((260, 4095), "bfloat16"):
    specs = [(shape, dtype)] * 2 + [(shape[-1:], dtype)] + [(shape[-1:], "float32")] * 2
    case(f"column-sums-{shape[-1]}-{dtype}", with_gradients(_residual_norm), *specs)


def _padded_logits(wide, labels):
    """Rows of an odd length that start at aligned addresses, and a gradient that is written between margins."""
    logits = wide[:, :1029]
    chosen = labels % 1029 == constant(np.arange(1029), "int32")
    loss, (gradient,) = with_gradients(lambda x: normalization.negative_log_likelihood(x, chosen, 1))(logits)
    return loss, shapes.pad(gradient, wide.shape, [range(len(wide)), range(1029)], 0)


for dtype in FLOATS[:2]:
    case(f"row-tails-{dtype}", _padded_logits, ((19, 1032), dtype), ((19, 1), "int32"))
case(
    "counting",
    lambda x: x + cast(constant(np.arange(72).reshape(3, 1, 24), "int64"), "float16"),
    ((3, 5, 24), "float16"),
)


def _spoiled(rng, size, at, dtype, value):
    x = rng.normal(size=size).astype(dtypes.to_numpy(dtype))
    x[at] = value
    return x


for dtype in FLOATS:
    specs = [partial(_spoiled, size=40_003, at=at, dtype=dtype, value=v) for at, v in ((-1, np.inf), (20_000, np.nan))]
    case(
        f"finite-{dtype}",
        lambda a, b, *good: [all_finite(xs) for xs in (good, [*good, a], [b, *good])],
        *specs,
        *[((1 + 200 * n,), {3: "float32", 5: "float64"}.get(n, dtype)) for n in range(135)],
    )
    case(
        f"magnitude-{dtype}",
        lambda a, b, *good: [max_abs(good), max_abs(good[:1]), *(max_abs([*good, x]) < np.inf for x in (a, b))],
        *specs,
        *[((1 + 200 * n,), (dtype, "float32")[n == 3]) for n in range(135)],
    )
    for width in (16, 3):
        tokens = lambda rng: np.minimum(rng.geometric(0.2, (6, 50)), 29).astype("int32")  # noqa: E731
        case(f"lookup-{width}-{dtype}", with_gradients(indexing.take), ((30, width), dtype), tokens)
along = with_gradients(partial(indexing.take_along_axis, axis=1))
case("lookup-along", along, ((5, 10, 3), "float32"), ((5, 7, 3), "int32"))
case("scatter-int", lambda x, i: indexing.scatter_add(x, abs(i), 10), ((2, 40, 4), "int32"), ((2, 40), "int32"))


def _pools(x, window):
    with GradientTape() as tape:
        first = with_gradients(partial(pooling.max_pool, window=window))(x * x)
        weighted = emit(pooling.MAX_UNPOOL, [first[0], first[0].node.outputs[1]], window=window) * x
    return first, tape.gradient(weighted, x), with_gradients(partial(pooling.average_pool, window=window))(x)


for dtype in ("float32", "float16"):
    for channels, size, strides, padding in ((16, (2, 2), (2, 2), "valid"), (3, (3, 2), (2, 1), "same")):
        window = Window.over((9, 8), size, strides, padding)
        case(f"pool-{size}-{dtype}", partial(_pools, window=window), ((5, 9, 8, channels), dtype))
wide = with_gradients(partial(pooling.max_pool, window=Window.over((20, 20), (17, 17), (3, 3), "valid")))
for name, size, strides in ("cubes", (2, 2, 2), (2, 2, 2)), ("overlapping", (3, 4, 3), (2, 3, 1)):
    window = Window.over((5, 7, 6), size, strides, "same")
    case(f"pool-{name}-float16", partial(_pools, window=window), ((2, 5, 7, 6, 8), "float16"))


def _rectified_pool(x):
    window, bias = Window.over((9, 8), (2, 2), (2, 2), "valid"), constant(np.linspace(-1, 1, 16), x.dtype)
    return emit(pooling.RECTIFIED_MAX_POOL, [x, bias], window=window, dtype=x.dtype)


case("pool-rectified-float16", _rectified_pool, ((5, 9, 8, 16), "float16"))
case("pool-wide", wide, ((2, 20, 20, 4), "float32"))

for dtype in (*FLOATS, "float64"):
    for flip in ((False, False), (True, False), (False, True), (True, True)):
        a, b = (40, 24)[:: 1 - 2 * flip[0]], (24, 10)[:: 1 - 2 * flip[1]]
        case(
            f"matmul-{flip}-{dtype}", with_gradients(partial(matmul.stacked_matmul, flip=flip)), (a, dtype), (b, dtype)
        )
    case(f"matmul-stack-{dtype}", with_gradients(matmul.matmul), ((3, 2, 7, 16), dtype), ((3, 2, 16, 5), dtype))
    for rows, width in ((33, 64), (1, 10), (7, 1)):
        specs = ((rows, 24), dtype), ((24, width), dtype), ((width,), dtype)
        case(f"dense-{width}-{dtype}", lambda x, w, b: (apply("relu", x @ w + b), (x * 2) @ w + b), *specs)
for dtype in dtypes.HALF_PRECISION:
    unrounded = partial(matmul.stacked_matmul, flip=(True, False), dtype="float32")
    case(f"matmul-unrounded-{dtype}", unrounded, ((3000, 24), dtype), ((3000, 10), dtype))

for name, (ins, outs, size, strides, padding, dilation, groups) in {
    "plain": (16, 32, (3, 3), (1, 1), "same", (1, 1), 1),
    "thin": (1, 5, (3, 3), (1, 1), "valid", (1, 1), 1),
    "uneven": (8, 16, (3, 2), (2, 2), "same", (1, 1), 1),
    "one-sided": (4, 4, (1, 2), (1, 1), "causal", (1, 1), 1),
    "pointwise": (12, 20, (1, 1), (1, 1), "same", (1, 1), 1),
    "patchwise": (3, 8, (8, 8), (8, 8), "same", (1, 1), 1),
    "point": (8, 8, (1, 1), (2, 2), "same", (1, 1), 1),
    "dilated": (3, 4, (2, 3), (1, 1), "causal", (3, 2), 1),
    "narrow": (3, 8, (3, 2), (2, 1), "same", (1, 1), 1),
    "misaligned": (21, 7, (3, 3), (1, 1), "same", (2, 1), 1),
    "grouped": (6, 9, (3, 3), (2, 1), "same", (1, 1), 3),
    "depthwise": (8, 16, (3, 3), (1, 1), "same", (1, 1), 8),
}.items():
    conv = partial(convolution.conv, window=Window.over((10, 9), size, strides, padding, dilation), groups=groups)
    for dtype in (*FLOATS, "float64") if name == "plain" else FLOATS[:2]:
        specs = ((4, 10, 9, ins), dtype), ((outs, *size, ins // groups), dtype)
        case(f"conv-{name}-{dtype}", with_gradients(conv), *specs)

for name, (image, channels, multiplier, size, strides, padding, dilation) in {
    "3x3": ((9, 19), 8, 1, (3, 3), (1, 1), "same", (1, 1)),
    "7x7": ((7, 7), 20, 1, (7, 7), (1, 1), "same", (1, 1)),
    "strided": ((12, 22), 6, 1, (5, 5), (2, 2), "same", (1, 1)),
    "dilated": ((11, 30), 3, 2, (2, 3), (1, 1), "causal", (2, 3)),
    "long": ((1, 70), 5, 1, (1, 31), (1, 3), "valid", (1, 2)),
    "huge": ((18, 20), 4, 1, (17, 17), (1, 1), "same", (1, 1)),
    "skipping": ((8, 13), 4, 3, (1, 2), (3, 4), "valid", (1, 1)),
}.items():
    conv = partial(convolution.conv, window=Window.over(image, size, strides, padding, dilation), groups=channels)
    for dtype in (*FLOATS, "float64") if name == "7x7" else FLOATS[:2]:
        specs = ((3, *image, channels), dtype), ((channels * multiplier, *size, 1), dtype)
        case(f"depthwise-{name}-{dtype}", with_gradients(conv), *specs)


def hard_to_sort(rng, shape, dtype):
    """With many ties, and the extremes of the dtype."""
    if dtypes.is_float(dtype):
        values = np.where(rng.random(shape) < 0.5, rng.normal(size=shape), rng.integers(-3, 4, shape))
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    else:
        values = rng.integers(-99, 100, shape)
        special = [0, 1] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.where(rng.random(shape) < 0.2, rng.choice(special, shape), values).astype(dtypes.to_numpy(dtype))


def _orders(x):
    return sorting.sorting_order(x), sorting.sorting_order(x, descending=True, count=min(5, x.shape[-1]))


for shape in (700, 1), (300, 7), (2, 3, 2048), (2, 5000), (11_000,):
    for dtype in dtypes.ITEMSIZE if shape[-1] == 5000 else FLOATS[:2]:
        case(f"sort-{shape[-1]}-{dtype}", _orders, partial(hard_to_sort, shape=shape, dtype=dtype))
for dtype in FLOATS[:2]:
    case(f"sort-gradient-{dtype}", with_gradients(ops.sort), ((3, 5, 77), dtype))

for name, (ins, strides, groups) in {
    "plain": (8, (1, 1, 1), 1),
    "strided": (8, (2, 1, 2), 1),
    "thin": (1, (1, 2, 1), 1),
    "grouped": (8, (1, 1, 1), 2),
    "depthwise": (4, (2, 1, 1), 4),
}.items():
    conv = partial(convolution.conv, window=Window.over((4, 6, 7), (3, 3, 3), strides, "same"), groups=groups)
    for dtype in FLOATS[:2]:
        specs = ((3, 4, 6, 7, ins), dtype), ((8, 3, 3, 3, ins // groups), dtype)
        case(f"conv-volume-{name}-{dtype}", with_gradients(conv), *specs)

heads = with_gradients(lambda x: attention.attention(*custom.split(x, [2, 2, 2], 2), scale=0.2))
case("attention-one-product-float16", heads, ((3, 40, 6, 32), "float16"))

for name, (queries, keys, size, causal) in {
    "plain": (128, 128, 64, False),
    "causal": (37, 37, 32, True),
    "cross": (5, 70, 8, False),
    "odd": (6, 6, 5, True),
}.items():
    for dtype in dtypes.HALF_PRECISION:
        specs = [((2, length, 3, size), dtype) for length in (queries, keys, keys)]
        function = with_gradients(partial(attention.attention, scale=size**-0.5, causal=causal))
        case(f"attention-{name}-{dtype}", function, *specs)


def _with_every_option(q, k, v, bias):
    masks, key = (constant(np.arange(k.shape[1]) % 5 > 0)[None, None, None],), constant(3, "int64")
    return attention.attention(q, k, v, 0.3, True, masks=masks, bias=bias, dropout=0.2, random_key=key)


for length in (40, 520):  # the longer goes in blocks
    for dtype in FLOATS[:2]:
        specs = [((2, length, count, 8), dtype) for count in (2, 1, 1)] + [((2, 2, 1, length), dtype)]
        case(f"attention-options-{length}-{dtype}", with_gradients(_with_every_option), *specs)


def _decode(packed, k, v, chances):
    """The query is some heads of a larger tensor. The first row sees no key."""
    mask = (chances > 0) & (constant(np.arange(len(k))) > 0)[:, None, None, None]
    return attention.attention(packed[:, :, 1:5], k, v, 0.3, masks=(mask,))


for rows, keys, shared, size in (3, 300, 4, 64), (34, 40, 2, 24), (2, 33, 1, 128):
    for dtype in FLOATS:
        specs = [((rows, 1, 6, size), dtype), *[((rows, keys, shared, size), dtype)] * 2]
        case(f"decoding-{size}-{dtype}", _decode, *specs, ((1, 1 if rows == 3 else 4, 1, keys), "float32"))
unmasked = with_gradients(partial(attention.attention, scale=0.2))
case("decoding-unmasked", unmasked, *[((2, length, 3, 4), "float32") for length in (1, 50, 50)])


def _write_slices(x, block):
    def step(carry, at):
        return ops.slice_update(carry, (at, 0, 3 - 2 * at), ops.flip(block, 1)), None

    return ops.scan(step, x, ops.arange(4))[0]


for dtype in ("float16", "int64", "bool"):
    case(f"update-{dtype}", _write_slices, ((5, 70, 9), dtype), ((2, 70, 3), dtype))
