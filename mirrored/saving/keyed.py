"""Keras 3's `.weights.h5` layout: each object's arrays are `<its path from the model>/vars/0`, `1`..."""

from mirrored.saving import extras
from mirrored.saving.contents import Arrays, Contents, OptimizerState
from mirrored.saving.hdf5 import Group
from mirrored.saving.writer import Writer

_INNER = "inner_optimizer"


def write(writer: Writer, contents: Contents) -> None:
    for path, variables in contents.layers.items():
        group = writer.numbered(writer.root, f"{path}/vars", variables)
        if (name := contents.names.get(path, "")).isprintable() and name:
            group.attrs["name"] = name
    wrapped = (contents.compile_config.get("optimizer") or {}).get("class_name") == "LossScaleOptimizer"
    for path, state in contents.optimizers.items():
        variables = state.variables
        if wrapped and path == "optimizer":  # Keras's wrapper has a count, a rate and the scale, then the rest again
            writer.numbered(writer.root, f"{path}/{_INNER}/vars", variables)
            variables = [variables[0], 0.0, *state.loss_scale[:2], *variables]
        writer.numbered(writer.root, f"{path}/vars", variables, link=True)
    extras.write(writer, contents)


def standard_path(path: str) -> str:
    """On Windows, Keras joins paths with backslashes. Keras 2 has another word for a model's layers."""
    return path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")


def read(root: Group) -> Contents:
    owners = {standard_path(group.path[1:]): group for group in root.walk() if "vars" in group}
    groups: dict[str, Arrays] = {path: group.numbered("vars") for path, group in owners.items()}
    if not groups:
        raise ValueError("it is an HDF5 file, but holds no weights in any layout of Keras.")
    contents = Contents(groups, keyed=True)
    contents.names = {
        path: str(name) for path, group in owners.items() if (name := group.group("vars").attribute("name"))
    }
    # Nothing marks an optimizer, so any group may be one.
    for path, arrays in groups.items():
        inner = groups.get(f"{path}/{_INNER}")
        contents.optimizers[path] = OptimizerState(inner, arrays[2:4]) if inner else OptimizerState(arrays)
    extras.read(root, contents)
    return contents
