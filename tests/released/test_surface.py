"""A program that was written against a release keeps working: no public name or parameter goes, moves or changes.

`surface.txt` records what has been released, in sections for the modules, the objects in `OBJECTS`, and the commands:

    Dense(units, activation=None)     a function, class or method, with its parameters
    Dense.kernel                      a name that has none
    Dense < mirrored.layers.Layer     a subclass, which also has all that is recorded for its base
    Layer = mirrored.layers.Layer     another name for something, with all that is recorded for that

New names, flags and optional parameters pass without being recorded. To promise them, as a release does, run
`python -m tests.released.surface`, and copy its new and longer lines into the file. Write those for objects by hand.
Take no line out, and shorten none: that breaks someone's program.
"""

import importlib
import inspect
import pkgutil
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import mirrored
from tests.released.surface import command_lines, parse_signature, signature_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def read_sections():
    text = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8")
    return {title.strip("[]"): lines for title, *lines in map(str.splitlines, text.split("\n\n"))}


def index_by_path(sections):
    """For each class, function or constant: what follows its name on each of its lines."""
    records = defaultdict(list)
    for title, lines in sections.items():
        for line in lines:
            name, rest = re.fullmatch(r"(\w+)(.*)", line).groups()
            records[f"{title}.{name}"].append(rest)
    return dict(records)


SECTIONS = read_sections()
RECORDS = index_by_path(SECTIONS)


def trained_model():
    model = mirrored.Sequential([mirrored.Input((2,)), mirrored.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(np.ones((4, 2)), np.ones((4, 1)), verbose=0)
    return model


def scaling_report():
    return mirrored.scaling(trained_model(), np.ones((4, 2)), np.ones((4, 1)), 4, devices=["cpu"])


def pool_timeline():
    with mirrored.experiments.Pool(["cpu"]) as pool:
        return pool.timeline()


# The manual names attributes of these, which their classes do not show or whose classes are in no `__all__`.
OBJECTS = {
    "a data set": lambda: mirrored.utils.timeseries_dataset_from_array(np.arange(9), None, 2),
    "a device": lambda: mirrored.device("cpu"),
    "a history": lambda: trained_model().history,
    "a layer": lambda: trained_model().layers[0],
    "a model": trained_model,
    "a plan": lambda: trained_model().plan(4),
    "a pool's timeline": pool_timeline,
    "a scaling report": scaling_report,
    "a row of a scaling report": lambda: scaling_report().rows[0],
    "a tensor": lambda: mirrored.ops.ones((2, 2)),
    "a topology": lambda: mirrored.topology(["cpu"]),
}


def signature_breaks(old, new):
    """How a call that fits the signature `old` may fail, or mean something else, with `new`."""
    names = list(new.parameters)
    matched = set()
    for position, before in enumerate(old.parameters.values()):
        if before.kind in _VARIADIC:
            now = next((p for p in new.parameters.values() if p.kind == before.kind), None)
        elif before.kind == before.POSITIONAL_ONLY:
            now = new.parameters[names[position]] if position < len(names) else None
        else:
            now = new.parameters.get(before.name)
        matched.add(now and now.name)
        if now is None or now.kind not in (before.kind, before.POSITIONAL_OR_KEYWORD):
            yield f"`{before.name}` is gone, or can no longer be passed as it was"
            continue
        if before.kind in (*_POSITIONAL, before.VAR_POSITIONAL) and names.index(now.name) != position:
            yield f"`{before.name}` has moved"
        if before.default is not before.empty and now.default != before.default:
            yield f"`{before.name}` no longer has the default {before.default}"
    for now in new.parameters.values():
        if now.name not in matched and now.default is now.empty and now.kind not in _VARIADIC:
            yield f"`{now.name}` is new and has no default"


def breaks(path, value, records):
    """How `value` falls short of its records."""
    members = {}
    for record in records:
        if record.startswith("("):
            yield from (f"{path}: {fault}" for fault in signature_breaks(parse_signature(record), signature_of(value)))
        elif record.startswith(" = "):
            yield from breaks(path, value, RECORDS[record[3:]])
        elif record.startswith(" < ") and not issubclass(value, pkgutil.resolve_name(record[3:])):
            yield f"{path} is no longer a subclass of {record[3:]}"
    for record in member_records(records):
        name, rest = re.fullmatch(r"\.(\w+)(.*)", record).groups()
        members[name] = rest
    for name, rest in members.items():
        yield from attribute_breaks(path, value, name, [rest])


def member_records(records):
    """Those of a class's bases come first, so that its own replace them."""
    for record in records:
        if record.startswith(" < "):
            yield from member_records(RECORDS[record[3:]])
    yield from (record for record in records if record.startswith("."))


def attribute_breaks(path, owner, name, records):
    if hasattr(owner, name):
        yield from breaks(f"{path}.{name}", getattr(owner, name), records)
    else:
        yield f"{path}.{name} is gone"


@pytest.mark.parametrize("title", [title for title in SECTIONS if title != "command line"])
def test_released_names_and_parameters_stay(title):
    owner = OBJECTS[title]() if title in OBJECTS else importlib.import_module(title)
    names = dict.fromkeys(re.match(r"\w+", line)[0] for line in SECTIONS[title])
    faults = [fault for name in names for fault in attribute_breaks(title, owner, name, RECORDS[f"{title}.{name}"])]
    faults += [f"{name} is not in `__all__`" for name in names if name not in getattr(owner, "__all__", names)]
    assert not faults, "\n".join(faults)


def test_released_commands_and_flags_stay():
    released, now = set(SECTIONS["command line"]), set(command_lines())
    assert released - now == set()
    commands = {" ".join(line.split()[:2]) for line in released}
    assert [line for line in now - released if "(required)" in line and " ".join(line.split()[:2]) in commands] == []


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        ("(a, b=1, *, c=2, **kwargs)", None),
        ("(a=0, b=1, d=3, c=2, *, e=4, **others)", None),
        ("(a, *, c=2, **kwargs)", "`b` is gone"),
        ("(a, *, b=1, c=2, **kwargs)", "`b` is gone"),
        ("(a, /, b=1, *, c=2, **kwargs)", "`a` is gone"),
        ("(a, b=1, *, c=2)", "`kwargs` is gone"),
        ("(a, d=3, b=1, *, c=2, **kwargs)", "`b` has moved"),
        ("(a, b=1, *, c=3, **kwargs)", "`c` no longer has the default 2"),
        ("(a, b, *, c=2, **kwargs)", "`b` no longer has the default 1"),
        ("(a, b=1, *, c=2, d, **kwargs)", "`d` is new"),
    ],
)
def test_what_counts_as_a_break(new, fault):
    found = signature_breaks(parse_signature("(a, b=1, *, c=2, **kwargs)"), parse_signature(new))
    assert [text[: len(fault or "")] for text in found] == ([fault] if fault else [])
