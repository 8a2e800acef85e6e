"""The data that only mirrored needs, in an HDF5 group that Keras ignores."""

import json

from mirrored.saving.contents import FORMAT_VERSION, Contents, OptimizerState
from mirrored.saving.hdf5 import Group
from mirrored.saving.writer import Writer

GROUP = "__mirrored__"
_FORMAT_1_GROUP = "mirrored"


def write(writer: Writer, contents: Contents) -> None:
    group = writer.root.create_group(GROUP)
    group.attrs["structure"] = json.dumps(contents.structure)
    group.attrs["positions"] = json.dumps(contents.positions)
    group.attrs["optimizers"] = json.dumps({path: state.covers for path, state in contents.optimizers.items()})
    writer.numbered(group, "seeds", contents.seeds)
    for index, state in enumerate(contents.optimizers.values()):
        writer.numbered(group, f"optimizer_{index}", state.variables, link=True)
        writer.numbered(group, f"loss_scale_{index}", state.loss_scale, link=True)


def version(root: Group) -> int:
    """The file's format version, or 0 if mirrored did not write it. A newer one than ours raises."""
    found = int(root.attribute("mirrored_format_version") or 0)
    if found > FORMAT_VERSION:
        raise ValueError(f"it has format {found}, and {FORMAT_VERSION} is the newest known. Upgrade mirrored.")
    return found


def read(root: Group, contents: Contents) -> None:
    """Read the extra data into `contents`."""
    if GROUP in root:
        group = root.group(GROUP)
        contents.structure, contents.positions = group.json("structure"), group.json("positions")
        contents.seeds = group.numbered("seeds")
        contents.optimizers = {
            path: OptimizerState(group.numbered(f"optimizer_{index}"), group.numbered(f"loss_scale_{index}"), covers)
            for index, (path, covers) in enumerate(group.json("optimizers").items())
        }
    elif version(root) == 1:
        group = root.group(_FORMAT_1_GROUP)
        contents.structure, contents.seeds = group.json("structure"), group.listed("seeds")
        for state in contents.optimizers.values():
            state.loss_scale = group.listed("loss_scale")
