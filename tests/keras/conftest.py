import os
from contextlib import nullcontext
from importlib.metadata import distributions

import pytest

from tests.keras.quick import draw_with_numpy, numpy_copy_in_place

# Each program runs once or twice, on a few numbers: optimizing it costs far more than it saves.
_FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
# XLA aborts on a flag that it does not know, and these come and go.
if any(found.version.startswith("0.10.") for found in distributions(name="jaxlib")):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", _FLAGS)


@pytest.fixture(autouse=True, scope="module")
def _quick_keras(request):
    keras = getattr(request.module, "keras", None) or pytest.importorskip("keras")
    on_numpy = keras.backend.backend() == "numpy"
    with numpy_copy_in_place() if on_numpy else nullcontext(), pytest.MonkeyPatch.context() as patch:
        if not on_numpy:
            draw_with_numpy(keras, patch.setattr)
        yield
