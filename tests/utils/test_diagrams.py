"""`plot_model`. The graph is tested as DOT, and drawn too wherever Graphviz is installed."""

import html
import re
import shutil
import sys
from xml.etree import ElementTree

import pytest

import mirrored
from mirrored import layers, utils

pytest.importorskip("pydot")
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")

ODD_NAMES = ['a"b', "<b>x<b>", "a&amp;b", "a:b|{c}", "\\N\\n\\", "x]; y [z", "映画", "node"]


def cells(node):
    rows = re.findall(r"<td[^>]*>(?:<b>)?([^<]*)", node.get_label())
    return [html.unescape(row).replace("\\\\", "\\") for row in rows]


def graphs_in(graph):
    return [graph, *(inner for cluster in graph.get_subgraphs() for inner in graphs_in(cluster))]


def nodes_of(graph):
    return {node.get_name(): cells(node) for inner in graphs_in(graph) for node in inner.get_nodes()}


def edges_of(graph):
    names = {key: rows[0].split()[0] for key, rows in nodes_of(graph).items()}
    edges = [edge for inner in graphs_in(graph) for edge in inner.get_edges()]
    return sorted(f"{names[edge.get_source()]}>{names[edge.get_destination()]}" for edge in edges)


def nested():
    q, p = mirrored.Input((2,), name="q"), mirrored.Input((2,), name="p")
    inner = mirrored.Model([q, p], [layers.Dense(2, name="u")(q), layers.Dense(2, name="v")(p)], name="inner")
    a, b, shared = mirrored.Input((3,), name="a"), mirrored.Input((2,), name="b"), layers.Dense(2, "relu", name="s")
    u, v = inner({"p": b, "q": layers.Dense(2, name="d")(a)})
    return mirrored.Model([a, b], [layers.Add(name="sum")([shared(u), shared(b)]), layers.ReLU(name="r")(v)])


def odd():
    inner = mirrored.Sequential([layers.Identity(name=name) for name in ODD_NAMES], name='<i>"\\G\x01')
    return mirrored.Sequential([mirrored.Input((2,)), inner])


def test_edges_follow_the_tensors():
    outside = "a>d b>s s>sum "
    assert edges_of(utils.model_to_dot(nested())) == sorted((outside + "b>inner d>inner inner>s inner>r").split())
    expanded = utils.model_to_dot(nested(), expand_nested=True)
    assert edges_of(expanded) == sorted((outside + "b>p d>q q>u p>v u>s v>r").split())
    assert len(expanded.get_subgraphs()) == 1


def test_labels_show_what_is_asked_for():
    x = mirrored.Input((3,))
    model = mirrored.Model(x, layers.Dense(2, "relu", trainable=False)(x) * 2)
    plain = utils.model_to_dot(model, show_layer_names=False, subgraph=True)
    assert list(nodes_of(plain).values()) == [["InputLayer"], ["Dense"], ["multiply"]]
    full = utils.model_to_dot(model, True, True, False, show_layer_activations=True, show_trainable=True)
    shapes = ["Input shape: (None, 3)", "Output shape: (None, 2)"]
    assert nodes_of(full)["layer1"] == ["Dense", "Activation: relu", *shapes, "Output dtype: float32", "Not trainable"]


def test_a_subclassed_model_shows_its_layers_once_it_is_built():
    class Own(mirrored.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1, name="d")

        def call(self, x):
            return self.dense(x)

    with pytest.raises(ValueError, match="not built"):
        utils.model_to_dot(model := Own())
    model(mirrored.ops.ones((1, 2)))
    assert list(nodes_of(utils.model_to_dot(model, show_shapes=True)).values()) == [["d (Dense)"]]


def test_names_stay_text_in_the_source():
    titles = [rows[0] for rows in nodes_of(utils.model_to_dot(odd(), expand_nested=True)).values()]
    assert titles[2:] == [f"{name} (Identity)" for name in ODD_NAMES]


@needs_graphviz
def test_names_stay_text_in_the_picture(tmp_path):
    utils.plot_model(odd(), tmp_path / "a.svg", show_layer_names=True, expand_nested=True)
    texts = {text.text.strip() for text in ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}text")}
    assert texts >= {'<i>"\\G\\x01', *(f"{name} (Identity)" for name in ODD_NAMES)}


@needs_graphviz
def test_a_notebook_shows_the_picture(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.chdir(tmp_path)
    shown = utils.plot_model(nested(), show_shapes=True, dpi=30)
    assert shown.data == (tmp_path / "model.png").read_bytes()
    assert shown.data.startswith(b"\x89PNG")
    assert shown._repr_png_()
    assert "<svg" in utils.plot_model(nested(), "model.svg")._repr_svg_()


def test_what_is_missing_or_wrong_is_named_and_leaves_no_file(tmp_path, monkeypatch):
    model, path = nested(), tmp_path / "a.png"
    for options in {"to_file": tmp_path / "a.docx"}, {"rankdir": "up"}, {"splines": "a;b"}, {"dpi": 0}:
        with pytest.raises(ValueError, match=next(iter(options))):
            utils.plot_model(model, **{"to_file": path} | options)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ImportError, match="install graphviz"):
        utils.plot_model(model, path)
    monkeypatch.setitem(sys.modules, "pydot", None)
    with pytest.raises(ImportError, match=r"mirrored\[plot\]"):
        utils.plot_model(model, path)
    assert not list(tmp_path.iterdir())
