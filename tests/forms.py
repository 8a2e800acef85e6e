"""Small test models never gain from a sharded update or from gathered operands, so tests force those forms."""

from mirrored.compiler import compression, pipeline, sharding
from mirrored.compiler.costs import Costs

FORMS = ("reduced", "sharded", "gathered", "gathered and sharded")


def force(form, monkeypatch):
    monkeypatch.setattr(sharding._Finder, "saving", lambda *_: 1 if "sharded" in form else -1)
    monkeypatch.setattr(sharding, "_ALIGNED_ELEMENTS", 4)
    monkeypatch.setattr(sharding, "_ALIGNED_ROWS", 1)
    if "gathered" in form:
        monkeypatch.setattr(compression, "_LEAST_ELEMENTS", 2)
        monkeypatch.setattr(Costs, "scattering", lambda *_, **__: 1e9)
    else:
        monkeypatch.setattr(pipeline, "worth_gathering", lambda *_: set())
