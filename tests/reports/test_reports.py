from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from bprop.modules import Euclidean, Linear, Module, NN2Layer, Parallel, Residual, Sequential, Tanh
from bprop.reports import (
    Curve,
    Page,
    confusion_plot,
    curve_plot,
    diagram,
    history_plot,
    unit_diagram,
)
from bprop.trainers import History

SPECIAL_LABELS = ["<b>x</b> & \"y'", r"$\frac{$ 5 to $9", "$x^2$", "_id", "猫"]
pytestmark = pytest.mark.filterwarnings("error")


def find_elements(picture, tag):
    return list(ElementTree.fromstring(picture.svg).iterfind(f".//{{*}}{tag}"))


def extract_texts(picture):
    return [element.text for element in find_elements(picture, "text")]


class ParsedHTML(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.data, self.attributes = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.data.append(data)


def test_page_escapes_all_text(tmp_path):
    text = SPECIAL_LABELS[0]
    page = Page(text)
    page.section(text)
    page.question(text, text)
    page.text(text)
    page.items([text])
    page.code(text, folded_under=text)
    page.table([text], [[text]], text)
    page.picture(diagram(Tanh(2)), text)
    page.link(text, "javascript:x")
    page.write(tmp_path / "new" / "page.html")

    parsed = ParsedHTML((tmp_path / "new" / "page.html").read_text(encoding="utf-8"))
    assert "b" not in parsed.tags
    assert sum(text in data for data in parsed.data) == 14
    attributes = dict(parsed.attributes)
    assert attributes["alt"] == attributes["id"] == text
    assert attributes["src"].startswith("data:") and attributes["href"].startswith("./")


def test_table_rejects_a_short_row():
    with pytest.raises(ValueError, match="2 columns"):
        Page("t").table(["a", "b"], [[1]])


@pytest.mark.parametrize("name", SPECIAL_LABELS)
def test_plot_labels_are_not_parsed_as_markup(name):
    assert extract_texts(curve_plot({name: [3, 2, 1]}, name, name)).count(name) == 3
    assert extract_texts(confusion_plot([[1, 0], [2, 3]], [name, "other"])).count(name) == 2
    assert extract_texts(unit_diagram(Linear(1, 1), [name], [name])).count(name) == 2


def test_control_characters_and_long_labels_produce_valid_svg():
    assert "a\ufffdb" in extract_texts(confusion_plot(np.eye(2, dtype=int), ["a\x00b", "c" * 5000]))


def test_logarithmic_axes_have_decimal_tick_labels():
    curve = Curve([1, 0.01, 1e-4], x=[5, 10, 20], spread=[0.1, 0, 0])
    labels = extract_texts(curve_plot({"a": curve}, levels={"floor": 0.1}, log_x=True, log_y=True))
    assert {"5", "10", "20", "0.01", "floor"} <= set(labels)
    assert not any("$" in text for text in labels)


def test_history_plot_omits_an_empty_validation_curve():
    assert "validation" not in extract_texts(history_plot(History([2.0, 1.0])))
    assert "validation" in extract_texts(history_plot(History([2.0, 1.0], [2.0, 1.5])))


def test_confusion_plot_rows_are_the_true_classes():
    cells = {
        element.text: element
        for element in find_elements(confusion_plot([[11, 22], [33, 44]], "ab"), "text")
    }
    assert cells["11"].get("y") == cells["22"].get("y") != cells["33"].get("y")


def test_confusion_plot_size_is_bounded_for_many_classes():
    assert len(confusion_plot(np.eye(500, dtype=int), range(500)).svg) < 200_000


def test_diagram_renders_every_module_and_labels_shared_weights():
    class CustomContainer(Module):
        def __init__(self):
            self.inner = Linear(3, 3)

    tower = Sequential(NN2Layer(4, 5, 3), Residual(CustomContainer()))
    labels = extract_texts(diagram(Parallel(tower, tower, join=Euclidean())))
    assert {
        "NN2Layer",
        "Tanh(5)",
        "Residual",
        "CustomContainer",
        "Linear(3, 3)",
        "Euclidean()",
    } <= set(labels)
    assert labels.count("20 parameters") == labels.count("20 parameters, shared") == 1


def test_unit_diagram_renders_each_weight_and_truncates_wide_layers():
    small = unit_diagram(NN2Layer(4, 5, 3))
    assert (len(find_elements(small, "circle")), len(find_elements(small, "path"))) == (12, 35)
    wide = unit_diagram(NN2Layer(600, 5, 3))
    assert len(find_elements(wide, "circle")) == 22 and "600 inputs" in extract_texts(wide)
    with pytest.raises(ValueError, match="not a Sequential"):
        unit_diagram(Residual(Linear(2, 2)))


def test_picture_save_requires_an_svg_suffix(tmp_path):
    picture = diagram(Tanh(2))
    picture.save(tmp_path / "net.svg")
    assert (tmp_path / "net.svg").read_text(encoding="utf-8") == picture.svg
    with pytest.raises(ValueError, match="SVG"):
        picture.save(tmp_path / "net.png")
