"""What `Model.plan` reports: the memory, traffic and launches of a training step that is compiled but not run."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mirrored import tree
from mirrored.compiler.policy import MemoryPolicy
from mirrored.compiler.program import HOST, Program, with_repeats
from mirrored.devices.interconnect import Topology
from mirrored.graph.tensor import Tensor
from mirrored.presentation import format_table
from mirrored.training.objectives import Outputs, loss_name, map_spec


class _Row(NamedTuple):
    device: str
    rows: int
    bytes_held: int
    bytes_sent: int
    launches: int
    variables: int
    temporaries: int


@dataclass(frozen=True, repr=False)
class Plan:
    """The cost of one training step. Each figure is the largest over the replicas, and `print` shows them all.

    The body of a `while_loop` counts once, and so does each branch of a `cond` or `switch`.
    """

    _rows: tuple[_Row, ...]
    _policy: MemoryPolicy

    @property
    def shards_weights(self) -> bool:
        """Whether each replica keeps only its own part of the weights, gradients and optimizer state."""
        return self._policy.shards_state

    @property
    def recomputes(self) -> bool:
        """Whether the backward pass recomputes some activations to save memory."""
        return self._policy.recomputation is not None

    @property
    def chunks_logits(self) -> bool:
        """Whether the logits, their loss and its gradient are computed a chunk of rows at a time."""
        return self._policy.chunks_logits

    @property
    def variable_bytes(self) -> int:
        """The part of `bytes_per_device` that lasts between steps: weights, their 16-bit copies, optimizer state."""
        return max(row.variables for row in self._rows)

    @property
    def temporary_bytes(self) -> int:
        """The part of `bytes_per_device` for activations, gradients and what is being exchanged."""
        return max(row.temporaries for row in self._rows)

    @property
    def bytes_sent(self) -> int:
        """The bytes that a replica sends in one step, to other devices, to host memory or to other workers."""
        return max(row.bytes_sent for row in self._rows)

    @property
    def bytes_per_device(self) -> int:
        """The memory for weights, optimizer state, the batch and temporaries. Libraries' workspaces are not counted."""
        return max(row.bytes_held for row in self._rows)

    @property
    def launches(self) -> int:
        """The number of kernels and copies in one step, before the CUDA back end merges similar kernels."""
        return max(row.launches for row in self._rows)

    def __repr__(self) -> str:
        table = [[name.replace("_", " ") for name in _Row._fields]]
        table += [[device, *(f"{figure:,}" for figure in figures)] for device, *figures in self._rows]
        lines = [format_table(table, str.rjust)]
        lines += ["Weights, gradients and optimizer state are sharded."] * self.shards_weights
        lines += ["The logits are computed in chunks."] * self.chunks_logits
        lines += [f"The backward pass recomputes {self._policy.recomputation}."] * self.recomputes
        return "\n".join(lines)


def summarize(program: Program, topology: Topology) -> Plan:
    counted = list(with_repeats(program.instructions))
    copies = [(i.inputs[0], times) for i, times in counted if i.op == "copy" and i.inputs[0].slot != HOST]
    networked = sum(times * i.attrs.get("bytes_sent", 0) for i, times in counted if i.stream.replica == 0)
    rows = (
        _Row(
            name,
            len(program.shards[replica]),
            program.bytes_held(replica),
            networked + sum(times * source.nbytes for source, times in copies if source.replica == replica),
            sum(times for instruction, times in counted if instruction.stream.replica == replica),
            program.state_bytes(replica),
            program.arena_bytes[replica],
        )
        for replica, name in enumerate(topology.names[rank] for rank in topology._ranks)
    )
    return Plan(tuple(rows), program.policy)


def batch_specs(model: Any, rows: int) -> Any:
    """The shapes and dtypes of a batch of `rows` rows: from the last training batch, or else from the model."""
    specs = (model._programs and model._programs.training_specs()) or model._declared_batch()
    return tree.map_structure(lambda x: Tensor((rows, *x.shape[1:]), x.dtype), specs)


def declared_specs(model: Any) -> Any:
    """The shapes and dtypes of a batch, from the inputs, outputs and losses of a model, ours or Keras's."""
    inputs, outputs = getattr(model, "inputs", []), getattr(model, "outputs", [])
    if not inputs or any(None in x.shape[1:] or x.dtype == "string" for x in (*inputs, *outputs)):
        raise ValueError(
            f"`plan` needs the shapes of a batch, which model {model.name!r} does not declare. "
            "Start it with an `Input` of fixed shape, or call `train_on_batch` once first."
        )
    structure = model.output if len(outputs) > 1 else outputs[0]
    losses = Outputs(structure, getattr(model, "output_names", None)).spread("loss", map_spec(loss_name, model.loss))
    targets = [
        Tensor(y.shape[:-1], "int32") if "sparse" in str(loss).lower() else Tensor(y.shape, "float32")
        for y, loss in zip(tree.flatten(structure), losses, strict=True)
    ]
    return model.input if len(inputs) > 1 else inputs[0], tree.pack_like(structure, targets)
