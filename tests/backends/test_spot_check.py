"""A library's kernel is tried on random operands before it is used."""

from dataclasses import replace

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, cache, config
from mirrored.backends.cuda import spot_check_launches
from mirrored.compiler.program import Buffer, Slot
from mirrored.graph import dtypes
from tests.backends.kernel_cases import CASES, operands
from tests.backends.test_cuda_kernels import assert_matches_numpy
from tests.backends.test_emulated_kernels import slow_unless
from tests.backends.test_order import trained
from tests.devices.workloads import fitted
from tests.emulator import COMPILER, Emulator
from tests.fake_driver.kernels import with_numpy_rule
from tests.fake_driver.libraries import Candidate
from tests.helpers import compiled
from tests.test_promises import assert_close

WRONG = Candidate(is_wrong=True)
LIBRARY_CASES = [name for name in CASES if name.startswith(("matmul", "dense", "conv", "attention"))]
_FLAG = Buffer.dense(0, Slot("flag"), (), "int32")


@pytest.mark.parametrize("autotune", [False, True])
def test_a_wrong_kernel_is_skipped_and_the_verdict_is_kept(machine, monkeypatch, autotune):
    from mirrored.backends.cuda import libraries, spot_check

    record = machine(2)
    record.cublas.offers = lambda *_: [WRONG, Candidate()]
    config.set_autotune(autotune)
    with MirroredStrategy():
        fitted()
        libraries.findings().kernels.clear(), record.cublas.ran.clear()
        monkeypatch.setattr(spot_check, "agrees", lambda *_: pytest.fail("checked again"))
        fitted()
    assert set(record.cublas.ran) == {(0, 1), (1, 1)}


@pytest.mark.parametrize(("name", "op"), [("conv-plain-float16", "conv_filter_grad"), ("dense-64-float32", "matmul")])
def test_if_every_kernel_is_wrong_ours_runs_with_a_warning(machine, name, op):
    record = machine(1, computes=True)
    record.cublas.offers = record.cudnn.offers = lambda _, each: [WRONG if each.op == op else Candidate()]
    with pytest.warns(UserWarning, match="The reason: its kernel gave wrong results"):
        assert_matches_numpy(name)


def test_checks_leave_the_weights_alone(machine):
    wanted = trained(mirrored.device("cpu"))
    machine(2, computes=True)
    assert_close(trained(MirroredStrategy()), wanted)


def test_with_no_room_for_a_check_the_step_runs_and_no_verdict_is_kept(machine, tmp_path):
    machine(1)
    weight = mirrored.Variable(np.ones((1024, 1024), "float32"))
    mirrored.set_memory_limit(6 << 20)
    compiled(lambda x: x @ weight, np.ones((2, 1024), "float32"), backend="gpu")
    assert not (tmp_path / "cache" / "verdicts").exists()


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


def view(buffer, contents):
    strides = [stride * buffer.itemsize for stride in buffer.strides]
    return np.lib.stride_tricks.as_strided(contents[buffer].view(dtypes.to_numpy(buffer.dtype)), buffer.shape, strides)


def filled_and_computed(emulator, instruction):
    contents = {each: np.zeros(np.ptp(each.span()), "uint8") for each, _ in instruction.accesses()}
    emulator.run(lambda at: [few_blocks(f, 2) for f in spot_check_launches.fills(instruction, at)], contents, contents)
    arrays = [view(x, contents) for x in instruction.inputs]
    if instruction.op == "attention_grad":  # whose decomposition works out the softmax's denominators for itself
        forward = with_numpy_rule(replace(instruction, op="attention"))
        arrays[4][...] = forward.primitive.run(arrays[:3], [], instruction.attrs)[1]
    results = with_numpy_rule(instruction).primitive.run(
        arrays, [y.dtype for y in instruction.outputs], instruction.attrs
    )
    for y, result in zip(instruction.outputs, results, strict=True):
        view(y, contents)[...] = result
    return contents


def few_blocks(launch, count):
    return launch._replace(grid=(count, 1))


def is_found_wrong(emulator, instruction, contents):
    flag = np.zeros(4, "uint8")

    def plan(address):
        return [few_blocks(spot_check_launches.comparison(instruction, address, address(_FLAG)), 16)]

    emulator.run(plan, contents | {_FLAG: flag}, [_FLAG])
    return flag.any()


@pytest.fixture
def with_cudnns_attention(monkeypatch):
    from mirrored.backends.cuda import libraries

    monkeypatch.setattr(libraries, "_cudnn_wins", lambda *_: True)


@pytest.mark.usefixtures("with_cudnns_attention")
@pytest.mark.skipif(not COMPILER, reason="it needs g++")
@pytest.mark.parametrize(
    "name",
    [
        slow_unless(name == "conv-plain-float16", name)
        for name in LIBRARY_CASES
        if name.endswith("float16") and "options" not in name
    ],
)
def test_the_kernels_pass_numpys_results_and_no_others(machine, emulator, name):
    record, instructions = machine(1), []
    record.cublas.offers = record.cudnn.offers = lambda _, each: instructions.append(each) or [Candidate()]
    compiled(CASES[name][0], *operands(name), backend="gpu")
    for instruction in instructions:
        contents = filled_and_computed(emulator, instruction)
        assert not is_found_wrong(emulator, instruction, contents), instruction
        for y in instruction.outputs:
            view(y, contents)[...] *= -1
            assert is_found_wrong(emulator, instruction, contents), instruction
            view(y, contents)[...] *= -1


@pytest.mark.gpu
@pytest.mark.usefixtures("with_cudnns_attention")
@pytest.mark.parametrize("name", LIBRARY_CASES)
def test_on_a_card_real_kernels_pass_and_one_that_does_nothing_fails(name, monkeypatch):
    from mirrored.backends.cuda import libraries, spot_check

    agrees, verdicts = spot_check.agrees, set()

    def both(*arguments):
        *problem, kernel = arguments
        verdicts.add((agrees(*problem, kernel), agrees(*problem, kernel._replace(run=lambda *_: None))))

    monkeypatch.setattr(spot_check, "agrees", both)
    monkeypatch.setattr(
        cache, "load", lambda kind, key, load=cache.load: None if kind == "verdicts" else load(kind, key)
    )
    libraries.findings().kernels.clear()
    compiled(CASES[name][0], *operands(name), backend="gpu")
    assert verdicts <= {(True, False)}
