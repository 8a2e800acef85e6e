"""The paths that cards which we do not have would take, forced on a real card and on a fake one."""

import pytest

import mirrored
from mirrored import MirroredStrategy, config
from tests.backends.test_cuda_kernels import assert_matches_numpy
from tests.backends.test_order import trained
from tests.disguise import Disguise
from tests.test_promises import assert_close

PASCAL, TURING, BLACKWELL = (6, 1), (7, 5), (12, 0)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def record(request):
    """That of the fake card, or None for the real one."""
    return request.getfixturevalue("machine")(1, computes=True) if request.param == "fake" else None


@pytest.mark.filterwarnings("ignore:cu(BLAS|DNN) .* cannot run")
@pytest.mark.parametrize(
    ("capability", "name", "library_calls"),
    [
        (PASCAL, "conv-plain-float32", set()),
        (PASCAL, "dense-64-float16", {"matmul"}),
        (PASCAL, "attention-causal-float16", {"matmul"}),
        (PASCAL, "casts-bfloat16", set()),
        (TURING, "conv-plain-float16", {"conv", "conv_input_grad", "conv_filter_grad"}),
        (TURING, "conv-plain-bfloat16", set()),
        (TURING, "dense-64-bfloat16", set()),
        (TURING, "attention-options-40-float16", set()),
        (TURING, "attention-cross-bfloat16", set()),
        (BLACKWELL, "attention-plain-float16", {"attention", "attention_grad"}),
    ],
)
def test_another_generations_path_matches_numpy(record, monkeypatch, capability, name, library_calls):
    Disguise(capability=capability).wear(monkeypatch)
    config.set_tf32(capability < (8, 0))  # which they must ignore
    assert mirrored.device("gpu").capability == capability
    assert_matches_numpy(name)
    assert not record or set(record.library_calls) == library_calls


@pytest.mark.parametrize(
    ("capability", "name", "advice"),
    [(PASCAL, "conv-plain-float32", r"nvidia-cudnn-cu12<9\.11"), (TURING, "dense-64-bfloat16", "mixed_float16")],
)
def test_an_old_card_says_why_it_is_slow(machine, capability, name, advice):
    machine(1, capability=capability, computes=True)
    with pytest.warns(UserWarning, match=f"much slower.*{advice}") as warned:
        assert_matches_numpy(name)
    assert len(warned) == 1


@pytest.mark.parametrize("linked", [False, True])
def test_separate_contexts_train_as_one_device(record, monkeypatch, linked):
    wanted = trained(mirrored.device("cpu"))
    Disguise(3, linked).wear(monkeypatch)
    assert mirrored.enable_peer_access().links[0][1:] == ("PCIe" if linked else "no access",) * 2
    assert_close(trained(MirroredStrategy()), wanted)
    assert not record or (len(record.launches), record.contexts) == (3, {0})


def test_separate_contexts_catch_a_kernel_that_is_used_in_another(machine, monkeypatch):
    """Which replicas on one card would not."""
    machine(1)
    from mirrored.backends.cuda import driver

    loaded, load = {}, driver.Context.load_module

    def load_only_once(context, source, binary):
        load(context, source, binary)
        context._modules[source] = loaded.setdefault(source, context._modules[source])

    monkeypatch.setattr(driver.Context, "load_module", load_only_once)
    trained(MirroredStrategy([0, 0]))
    Disguise(2).wear(monkeypatch)
    loaded.clear()
    with pytest.raises(AssertionError, match="was given something of"):
        trained(MirroredStrategy())


def test_a_disguised_card_gets_ptx_that_it_can_run(machine, monkeypatch):
    machine(1)
    from mirrored.backends.cuda import nvrtc

    Disguise().wear(monkeypatch)
    assert [nvrtc._target(each) for each in ((3, 0), TURING, (9, 0), BLACKWELL)] == [
        "sm_90a",
        "compute_75",
        "sm_90a",
        "sm_90a",
    ]
