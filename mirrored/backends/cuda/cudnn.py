"""Convolutions and fused attention through cuDNN's graph API."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from mirrored.backends.cuda import loading
from mirrored.backends.cuda.driver import Context
from mirrored.backends.cuda.tuning import Candidates, LibraryKernel, UnsupportedError
from mirrored.compiler.program import Buffer, Instruction

NAME = "cuDNN"
api = loading.cudnn_frontend()

_TYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT", "float64": "DOUBLE"}
# cuDNN's order of the axes, in terms of ours.
_HEAD_AXES, _SAME_AXES = (0, 2, 1, 3), (0, 1, 2, 3)
_LEAST_SCRATCH_LIMIT = 64 << 20
_REFUSALS = (api.cudnnGraphNotSupportedError, RuntimeError, ValueError)


def version() -> int:
    return api.backend_version()


@cache
def _handle(context: Context) -> Any:
    return api.create_handle()


def candidates(context: Context, instruction: Instruction, tf32: bool) -> Candidates:
    """The deterministic execution plans that cuDNN offers for a convolution or for attention."""
    dtype, is_conv = instruction.inputs[0].dtype, instruction.op.startswith("conv")
    compute = _type("float64" if dtype == "float64" else "float32")
    graph = api.pygraph(
        io_data_type=_type(dtype), intermediate_data_type=compute, compute_data_type=compute, handle=_handle(context)
    )
    tensors = (_conv if is_conv else _attention)(graph, instruction)
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([api.heur_mode.A, api.heur_mode.FALLBACK])
    except _REFUSALS as refusal:
        raise UnsupportedError(str(refusal)) from None
    graph.deselect_numeric_notes(_unwanted_notes(strict=dtype == "float32" and not tf32))
    if is_conv:  # these take seconds to build, and are seldom quicker
        graph.deselect_behavior_notes([api.behavior_note.RUNTIME_COMPILATION])
    limit = max(_LEAST_SCRATCH_LIMIT, 2 * sum(buffer.nbytes for buffer, _ in instruction.accesses()))

    @cache
    def build(index: int) -> LibraryKernel:
        try:
            graph.build_plan_at_index(index)
        except _REFUSALS as refusal:
            raise UnsupportedError(str(refusal)) from None
        scratch_bytes = graph.get_workspace_size_plan_at_index(index)
        if is_conv and scratch_bytes > limit:
            raise UnsupportedError(f"its kernel would take {scratch_bytes:,} bytes of scratch memory")
        return LibraryKernel(partial(_run, context, graph, index, tensors), scratch_bytes)

    return Candidates(graph.get_execution_plan_count(), build)


def _run(
    context: Context, graph: Any, index: int, tensors: list[Any], addresses: Sequence[int], stream: int, scratch: int
) -> None:
    api.set_stream(_handle(context), stream)
    pointers = {tensor.get_uid(): address for tensor, address in zip(tensors, addresses, strict=True)}
    graph.execute_plan_at_index(pointers, scratch, index, _handle(context))


def _unwanted_notes(strict: bool) -> list[Any]:
    names = ["NONDETERMINISTIC", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"]
    return [getattr(api.numerical_note, name) for name in names + ["TENSOR_CORE", "FFT", "WINOGRAD"] * strict]


def _type(dtype: str) -> Any:
    return getattr(api.data_type, _TYPES[dtype])


def _operand(graph: Any, buffer: Buffer, axes: Sequence[int]) -> Any:
    dim, stride = [buffer.shape[a] for a in axes], [buffer.strides[a] for a in axes]
    return graph.tensor(dim=dim, stride=stride, data_type=_type(buffer.dtype))


def _result(tensor: Any, buffer: Buffer, axes: Sequence[int]) -> Any:
    tensor.set_output(True).set_data_type(_type(buffer.dtype))
    tensor.set_dim([buffer.shape[a] for a in axes]).set_stride([buffer.strides[a] for a in axes])
    return tensor


def _conv(graph: Any, instruction: Instruction) -> list[Any]:
    """Add a convolution to the graph, and return its operands and result. cuDNN infers the groups from the shapes."""
    window = instruction.attrs["window"]
    axes = (0, window.rank + 1, *range(1, window.rank + 1))  # cuDNN lists the channels second
    first, second = (_operand(graph, buffer, axes) for buffer in instruction.inputs)
    how = {
        "pre_padding": window.before,
        "post_padding": window.after,
        "stride": window.strides,
        "dilation": window.dilation,
    }
    add = {"conv": graph.conv_fprop, "conv_input_grad": graph.conv_dgrad, "conv_filter_grad": graph.conv_wgrad}
    y = add[instruction.op](first, second, **{name: list(sizes) for name, sizes in how.items()})
    return [first, second, _result(y, instruction.outputs[0], axes)]


def _attention(graph: Any, instruction: Instruction) -> list[Any]:
    """Add attention or its gradient to the graph, and return its operands and results."""

    def axes(buffer: Buffer) -> Sequence[int]:
        return _SAME_AXES if buffer.dtype == "float32" else _HEAD_AXES  # the softmax's statistics

    operands = [_operand(graph, buffer, axes(buffer)) for buffer in instruction.inputs]
    how = {"attn_scale": float(instruction.attrs["scale"]), "use_causal_mask": instruction.attrs["causal"]}
    if instruction.op == "attention":
        q, k, v = operands
        results = graph.sdpa(q=q, k=k, v=v, generate_stats=True, **how)
    else:
        named = dict(zip(("q", "k", "v", "o", "stats", "dO"), operands, strict=True))
        results = graph.sdpa_backward(**named, use_deterministic_algorithm=True, **how)
    return operands + [_result(y, buffer, axes(buffer)) for y, buffer in zip(results, instruction.outputs, strict=True)]
