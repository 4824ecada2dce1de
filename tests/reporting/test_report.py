import xml.etree.ElementTree as ET

import optax
import pytest
from matplotlib.figure import Figure

import optax_discriminative as od
from tests.helpers import make_abstract_tree, make_dense_shapes, make_vit_shapes


def test_report_of_200_leaves_fits_one_screen():
    report = od.describe(
        od.finetune(1e-3, layer_decay=0.9, frozen="blocks/0"),
        make_abstract_tree(make_vit_shapes(32)),
    )
    lines = str(report).splitlines()
    assert len(report.rows) == 200
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert lines[3].split() == ["1", "blocks/0", "6", "296", "frozen"]
    assert lines[-4].split()[:6] == ["32", "blocks/31", "6", "296", "9.00e-04", "0.9"]


def test_report_escapes_names():
    name = '<img src=x onerror="alert(1)">&$x_$\x1b[31m'
    params, tx = make_abstract_tree(make_dense_shapes(name)), optax.scale(1.0)
    report = od.describe(tx, params, labels=name)
    page = ET.fromstring(report._repr_html_())
    assert {node.tag for node in page.iter()} == {
        "div",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "p",
        "b",
    }
    assert "".join(page.itertext()).count(name[:30]) >= 3
    assert "\x1b" not in str(report)
    figure = Figure()
    assert report.plot(figure.subplots()).get_xticklabels()[0].get_text().startswith(name[:35])
    figure.draw_without_rendering()


def test_report_plots_rate_by_depth():
    report = od.describe(
        od.finetune(0.8, layer_decay=0.5, frozen="blocks/0"), make_abstract_tree(make_vit_shapes(2))
    )
    moving, frozen = report.plot(Figure().subplots()).lines
    assert list(moving.get_xdata()) == [0, 2, 3]
    assert list(moving.get_ydata()) == pytest.approx([0.1, 0.4, 0.8], rel=1e-4)
    assert list(frozen.get_xdata()) == [1]


def test_report_folds_similar_layers_but_not_exceptions():
    tx = od.finetune(1.0, layer_decay=0.9, lr_mults={"blocks/70": 0.5}, frozen="blocks/[:60]")
    lines = [
        line.split()[:5]
        for line in str(od.describe(tx, make_abstract_tree(make_vit_shapes(80)))).splitlines()
    ]
    assert lines[3:7] == [
        ["1..60", "blocks/0..59", "360", "17.8k", "frozen"],
        ["61..70", "blocks/60..69", "60", "3.0k", f"{0.9**20:.2e}..{0.9**11:.2e}"],
        ["71", "blocks/70", "6", "296", f"{0.9**10 / 2:.2e}"],
        ["72..80", "blocks/71..79", "54", "2.7k", f"{0.9**9:.2e}..9.00e-01"],
    ]
