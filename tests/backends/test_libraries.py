"""What happens when cuBLAS or cuDNN fails, has no kernel, or is a bad release."""

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, config, layers
from tests.backends.kernel_cases import CASES, operands
from tests.backends.test_cuda_kernels import assert_close, assert_matches_numpy
from tests.devices.workloads import fitted, small_data, small_model
from tests.fake_driver.libraries import Candidate
from tests.helpers import compiled

pytestmark = pytest.mark.filterwarnings("error")
FAILING, HUGE = Candidate(error=RuntimeError("EXECUTION_FAILED")), Candidate(scratch_bytes=2 << 30)


@pytest.mark.parametrize("autotune", [False, True])
def test_a_candidate_that_raises_or_does_not_fit_is_skipped(machine, autotune):
    record = machine(2)
    record.cublas.offers = lambda *_: [FAILING, HUGE, Candidate(), FAILING, HUGE]
    config.set_autotune(autotune)
    with MirroredStrategy():
        fitted()
    assert set(record.cublas.ran) == {(0, 2), (1, 2)}


def test_a_kernel_that_was_second_best_for_lack_of_memory_is_not_kept(machine):
    record = machine(1)
    record.cublas.offers = lambda *_: [HUGE._replace(scratch_bytes=100 << 20), Candidate()]
    for limit, number in ((50 << 20, 1), (None, 0)):
        mirrored.set_memory_limit(limit)
        record.cublas.ran.clear()
        fitted()
        assert set(record.cublas.ran) == {(0, number)}


def test_replicas_that_repeat_a_product_never_take_different_kernels(machine):
    record = machine(2)
    record.cublas.offers = lambda context, _: [FAILING if context.device.index else Candidate(), Candidate()]
    with MirroredStrategy(), pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
        small_model().train_on_batch(*small_data(1))


def test_with_no_room_for_any_kernel_the_error_is_about_memory(machine):
    machine(1).cublas.offers = lambda *_: [FAILING, HUGE]
    with pytest.raises(MemoryError, match="gpu:0 is out of memory"):
        fitted()


def test_an_error_that_is_fatal_to_the_context_is_not_skipped(machine):
    record = machine(1)

    def offers(*_):
        record.driver.cuStreamSynchronize = lambda _: record.driver.real.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
        return [FAILING, Candidate()]

    record.cublas.offers = offers
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        fitted()
    assert not record.cublas.ran


@pytest.mark.parametrize(
    ("name", "op", "words"),
    [
        ("dense-64-float32", "matmul", r"cuBLAS 13\.6\.1 cannot run a matrix product on gpu:0"),
        ("conv-plain-float16", "conv", r"cuDNN 9\.19\.0 cannot run a convolution"),
        ("attention-causal-float16", "attention", "attention .* somewhat slower"),
        ("attention-cross-bfloat16", "attention_grad", "attention .* somewhat slower"),
    ],
)
def test_what_a_library_cannot_run_falls_back_with_one_warning(machine, name, op, words):
    record = machine(1, capability=(10, 0) if "attention" in op else (9, 0), computes=True)
    record.cublas.offers = record.cudnn.offers = lambda _, each: [FAILING if each.op.startswith(op) else Candidate()]
    with pytest.warns(UserWarning, match=f"{words}.*The reason: EXECUTION_FAILED") as warned:
        assert_matches_numpy(name), assert_matches_numpy(name)
    assert len(warned) == 1
    assert not any(called.startswith(op) for called in record.library_calls)


@pytest.mark.parametrize("name", ["attention-options-520-float16", "depthwise-strided-float16", "sort-5000-float16"])
def test_what_never_goes_to_cudnn_runs_on_two_cards_with_no_warning(machine, name):
    record, function, arrays = machine(2, computes=True), CASES[name][0], operands(name)
    batches = [x for x in arrays if len(x) == len(arrays[0])]
    filters = [mirrored.Variable(x, dtype=x.dtype.name) for x in arrays[len(batches) :]]
    on_cards = compiled(lambda *xs: function(*xs, *(each.value for each in filters)), *batches, backend="gpu", count=2)
    assert_close(on_cards, compiled(function, *arrays))
    assert set(record.library_calls) <= {"matmul"}


def test_attention_that_one_replicas_rows_are_refused_falls_back_there(machine):
    record = machine(2, computes=True)
    record.cudnn.offers = lambda context, _: [] if context.device.index else [Candidate()]
    with MirroredStrategy():
        x = mirrored.Input((128, 16))
        model = mirrored.Model(x, layers.MultiHeadAttention(2, 64, dtype="mixed_float16")(x, x))
    with pytest.warns(UserWarning, match="attention on gpu:1.*no deterministic kernel"):
        assert np.isfinite(model.predict(np.ones((5, 128, 16)), verbose=0)).all()


@pytest.mark.parametrize(
    ("capability", "release", "name", "of_cudnn"),
    [
        ((9, 0), 91900, "attention-plain-float16", {"attention"}),
        ((9, 0), 91900, "attention-causal-float16", set()),
        ((12, 0), 91700, "attention-plain-float16", set()),
        ((12, 0), 91800, "attention-causal-float16", {"attention", "attention_grad"}),
    ],
)
def test_attention_goes_to_cudnn_only_where_it_is_quicker_and_repeats(machine, capability, release, name, of_cudnn):
    record = machine(1, capability=capability)
    record.cudnn.release = release
    compiled(CASES[name][0], *operands(name), backend="gpu")
    assert set(record.library_calls) == of_cudnn


def test_a_bad_release_gets_one_warning_on_the_cards_that_it_harms(machine):
    machine(2, capability=(9, 0)).cublas.release = 130501
    fitted()
    machine(2, capability=(12, 0)).cublas.release = 130501
    with pytest.warns(UserWarning, match=r"cuBLAS 13\.5\.1 .* Install cuBLAS 13\.6\.1") as warned, MirroredStrategy():
        fitted()
    assert len(warned) == 1
