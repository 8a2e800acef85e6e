"""The fragments of `kernels/mma.cuh`, as the emulator has them."""

import numpy as np
import pytest

from mirrored.backends.cuda.launches import KernelLaunch, pack, source_of
from mirrored.compiler.program import Buffer, Slot
from mirrored.graph import dtypes
from tests.emulator import COMPILER, Emulator

PRODUCT = """
struct Args { const char* x; float* y; };
KERNEL product(const Args a, char*) {
  const int lane = threadIdx.x;
  copy_async(dynamic_shared() + 16 * lane, a.x + 16 * lane, true);
  commit_copies(), wait_for_copies(), __syncthreads();
  uint32 x[4], turned[4];
  float y[2][4] = {};
  load_matrices(x, shared_address(dynamic_shared()) + lane % 16 * 32 + lane / 16 * 16);
  load_transposed_matrices(turned, shared_address(dynamic_shared()) + lane % 16 * 32 + lane / 16 * 16);
  mma<T>(y[0], x, x[0], x[2]), mma<T>(y[1], x, turned[0], turned[1]);
  for (int i = 0; i < 8; ++i) a.y[i / 2 * 64 + lane * 2 + i % 2] = y[i / 4][i % 4];
}
"""


@pytest.mark.kernels
@pytest.mark.skipif(not COMPILER, reason="it needs g++")
@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((8, 0), "bfloat16"), ((8, 0), "float32")])
def test_a_warp_multiplies_a_tile_by_itself(tmp_path, rng, capability, dtype):
    x = rng.integers(-9, 9, (16, 32 // dtypes.ITEMSIZE[dtype]))
    arrays = x.astype(dtypes.to_numpy(dtype)), np.zeros((2, 16, 8), "float32")
    buffers = [Buffer.dense(0, Slot("input", n), array.shape, array.dtype.name) for n, array in enumerate(arrays)]

    def plan(address):
        source, args = source_of("mma.cuh", T=dtype) + PRODUCT, pack(*map(address, buffers))
        return [KernelLaunch(source, "product", (1, 1), (32, 1), args, shared_bytes=512)]

    contents = {buffer: array.ravel().view("uint8") for buffer, array in zip(buffers, arrays, strict=True)}
    Emulator(tmp_path, capability).run(plan, contents, buffers[1:])
    np.testing.assert_array_equal(arrays[1][0], x @ x[:8].T)
    if dtype != "float32":  # ldmatrix transposes 16-bit numbers
        np.testing.assert_array_equal(arrays[1][1], x @ x[:, :8])
