"""Strategies: which devices and workers a model runs on."""

from mirrored.distribute.multi_worker import MultiWorkerMirroredStrategy
from mirrored.distribute.strategy import MirroredStrategy
from mirrored.omitted import explain_omitted

__all__ = ["MirroredStrategy", "MultiWorkerMirroredStrategy"]

__getattr__ = explain_omitted(
    __name__,
    {
        "OneDeviceStrategy": "Use `with mirrored.device(name):`.",
        "NcclAllReduce HierarchicalCopyAllReduce ReductionToOneDevice": "Use `MirroredStrategy(all_reduce=...)`.",
        "ReduceOp get_replica_context": "A step sees the whole batch, so `ops.sum` and `ops.mean` cover all replicas.",
        "cluster_resolver": "Start the script with `mpiexec` or `srun`, and use `MultiWorkerMirroredStrategy()`.",
    },
)
