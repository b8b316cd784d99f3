import math

import numpy as np
import onnx
import pytest

import ampc
from ampc.report.html import training_page
from models import samples
from tests.helpers import parse

MARKUP = "</script><img src=x onerror=alert(1)><!--"
COUNT_PIXELS = """(canvas, color) => {
    const hex = getComputedStyle(canvas).getPropertyValue(color).slice(1);
    const wanted = hex.match(/../g).map((pair) => parseInt(pair, 16));
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let at = 0; at < data.length; at += 4) {
        count += data[at + 3] > 100 && wanted.every((v, i) => Math.abs(data[at + i] - v) < 6);
    }
    return count;
}"""


@pytest.fixture
def report_of(tmp_path):
    def html(result):
        result.save_report(tmp_path / "report.html")
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return html


def two_islands():
    """'large' holds 3e5, which fp16 cannot. The user keeps 'last'."""
    model = parse("""g (float[n, 4] x) => (float[n, 4] y) <float k = {1000}> {
        [first] a = MatMul(x, w)
        [grow] large = Mul(a, k)
        [shrink] b = Div(large, k)
        [middle] c = MatMul(b, w)
        [last] y = MatMul(c, w)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(4, dtype="float32"), "w"))
    lists = ampc.OpLists(fp32_nodes=["last"])
    return ampc.convert(model, op_lists=lists, data={"x": np.full((2, 4), 300.1, np.float32)})


def rows(page, section):
    cells = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return page.locator(f"#{section} tbody tr").evaluate_all(cells)


def names(page):
    return [row[1] for row in rows(page, "nodes")]


def pixels(page, section, color):
    return page.locator(f"#{section} canvas").evaluate(COUNT_PIXELS, f"--{color}")


def point_at(page, section, across, down):
    canvas = page.locator(f"#{section} canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
    return page.locator(f"#{section} .tip").inner_text()


def test_each_nodes_share_of_the_error(show, report_of):
    model = parse("""g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 0, -1, 0}> {
        [cancels] a = MatMul(x, w)
        [harmless] y = MatMul(a, w)
    }""")
    feeds = {"x": np.float32([[1.0001, 1.0002], [3.0007, 3.0003]])}
    page = show(report_of(ampc.convert(model, data=feeds)))
    shares = {row[1]: row[6] for row in rows(page, "nodes")}
    assert shares["cancels"] == "100%"
    assert pixels(page, "shares", "fp32")
    assert show(report_of(two_islands())).locator("#shares").count() == 0


def test_islands_ranges_and_errors(show, report_of):
    page = show(report_of(two_islands()))
    islands = rows(page, "islands")
    assert [row[:4] for row in islands] == [
        ["1", "2", "grow", "Mul, Div"],
        ["2", "1", "last", "MatMul"],
    ]
    assert "overflow" in islands[0][4] and "user" in islands[1][4]
    table = {row[1]: row[2:7] for row in rows(page, "nodes")}
    assert table["first"] == ["MatMul", "float16", "300", "3.3e-4", ""]  # 300.1 rounds to 300
    assert table["grow"] == ["Mul", "float32", "300,100", "3.3e-4", "1"]
    for section in ("ranges", "errors"):
        assert pixels(page, section, "low") and pixels(page, section, "fp32")

    page.locator("#islands tbody tr").first.click()
    assert names(page) == ["grow", "shrink"]
    assert "grow\nMul in float32\npeak 300,100" in point_at(page, "ranges", 0.42, 0.05)
    page.mouse.down()
    page.mouse.up()
    assert page.locator("#nodes .chosen .name").inner_text() == "grow"
    assert "first" in names(page)


def test_filters_sorting_and_dark_mode(show, report_of):
    page = show(report_of(two_islands()))
    page.get_by_label("Filter").fill("MATMUL")
    assert names(page) == ["first", "middle", "last"]
    page.get_by_label("precision").select_option("float32")
    assert names(page) == ["last"]
    page.get_by_label("Filter").fill("no such node")
    assert page.locator("#nodes .count").inner_text() == "Nothing matches"
    page.get_by_label("Filter").fill("")
    page.get_by_role("button", name="peak").click()
    assert names(page)[0] == "grow"

    brightness = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    assert page.evaluate(brightness) > 200
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(brightness) < 50
    page.evaluate("new Promise(requestAnimationFrame)")
    assert pixels(page, "ranges", "fp32")  # redrawn in the dark palette


def test_ten_thousand_nodes(show, report_of):
    chain = "\n".join(f"[n{i}] v{i + 1} = Neg(v{i})" for i in range(10_000))
    model = parse(f"g (float[2] v0) => (float[2] v10000) {{ {chain} }}")
    page = show(report_of(ampc.run_passes(model, "normalize")))
    assert page.locator("#nodes .count").inner_text() == "1 to 50 of 10,000"
    assert page.locator("*").count() < 1500
    page.locator("#nodes").get_by_role("button", name="Next").click()
    assert names(page)[0] == "n50"
    page.get_by_label("Filter").fill("n9876")
    assert names(page) == ["n9876"]


def test_a_large_graph_is_traced_in_part(show, report_of, monkeypatch):
    monkeypatch.setattr("ampc.api.error_growth._MOST_TRACED", 3)
    page = show(report_of(two_islands()))
    assert "one main-graph result in 2" in page.locator("#errors .lead").inner_text()
    assert [row[1] for row in rows(page, "nodes") if row[5]] == ["first", "shrink", "last"]


def test_names_stay_text(show, report_of):
    model = samples.conv()
    model.graph.name = model.graph.node[0].name = MARKUP
    model.graph.node[2].name = "\u202eright\x1bé"
    model.graph.node[-1].output[0] = model.graph.output[0].name = MARKUP + "out"
    page = show(report_of(ampc.convert(model, op_lists=ampc.OpLists(fp32=["Conv"]))))
    assert page.title() == page.locator("h1").inner_text() == MARKUP
    assert {MARKUP, "\\u202eright\\x1bé"} <= set(names(page))
    assert rows(page, "islands")[0][2] == MARKUP
    assert rows(page, "outputs")[0][0] == MARKUP + "out"
    assert point_at(page, "ranges", 0, 0.5).startswith(MARKUP)
    assert page.locator("img").count() == 0
    assert show(training_page([], MARKUP)).locator("h1").inner_text() == MARKUP


@pytest.mark.filterwarnings("ignore::ampc.AmpcWarning")
def test_an_overflow_is_shown(show, report_of):
    model = parse("g (float[2] x) => (float[2] y) { [square] y = Mul(x, x) }")
    calibrate = {"name": "calibrate", "data": {"x": np.float32([1000, 1])}}
    passes = [calibrate, {"name": "classify", "low": ["Mul"]}, "cast", "measure"]
    page = show(report_of(ampc.run_passes(model, passes)))
    assert page.locator(".tile.bad .value").inner_text() == "inf"
    assert "overflow is that of 'square'" in page.locator("#errors .lead").inner_text()
    assert {row[1]: row[4:6] for row in rows(page, "nodes")}["square"] == ["1e6", "inf"]
    assert "not finite" in page.locator("#errors .bar").inner_text()


def test_the_page_says_how_it_was_checked(report_of):
    model = samples.conv()
    probed = report_of(ampc.convert(model, device="cpu"))
    assert "Synthetic inputs" in probed and "emulated on the CPU" in probed
    assert "Your data" in report_of(ampc.convert(model, data=samples.feeds("conv")))
    unchecked = report_of(ampc.convert(model, probe=False))
    assert "Unchecked" in unchecked and "No ranges were measured" in unchecked
    assert "emulated" not in unchecked and "://" not in probed
    assert probed == report_of(ampc.convert(model, device="cpu"))


def test_the_commands_write_reports(show, cli, tmp_path):
    step, report = tmp_path / "step.onnx", tmp_path / "report.html"
    loss = ("--loss", "mse:y", "--init-loss-scaling", 2**24, "--report", report)
    assert cli("compile", samples.FOLDER / "loop.onnx", "-o", step, *loss).status == 0
    assert str(samples.FOLDER) not in report.read_text()
    page = show(report.read_text())
    assert page.title() == "loop.onnx"
    assert "it is part of the update" in page.locator("#islands").inner_text()

    data = samples.FOLDER / "loop.npz"
    assert cli("train", step, "--data", data, "--steps", 12, "--report", report).status == 0
    page = show(report.read_text())
    first = point_at(page, "scale", 0, 0.9)
    assert first.startswith("step 1\n") and first.endswith("skipped")
    assert pixels(page, "loss", "low") and pixels(page, "scale", "good")


def record(step, loss, skipped=False):
    return {"step": step, "loss": loss, "loss_scale": 1024.0, "skipped": skipped}


def test_a_long_run_keeps_its_spikes_and_skips(show):
    records = [record(step, 1.0) for step in range(1, 200_001)]
    records[100_005] = record(100_006, 41.0)
    records[100_006] = record(100_007, math.nan, skipped=True)
    records.append({"step": 200_000, "eval_loss": math.inf})
    html = training_page(records, "long")
    assert len(html) < 1e6
    page = show(html)
    assert "200,000" in page.locator(".tiles").inner_text()
    assert page.locator("#rate").count() == 0
    assert pixels(page, "scale", "bad") and pixels(page, "loss", "bad")
    point_at(page, "loss", 0.5, 0.5)
    page.mouse.down()
    point_at(page, "loss", 0.55, 0.5)
    page.mouse.up()
    assert point_at(page, "loss", 0.45, 0).split("\n") == [
        "steps 100,001 to 100,020",
        "loss 3.1053, from 1 to 41",
        "not finite in 1",
        "least loss scale 1024",
        "1 skipped",
    ]
    page.get_by_role("button", name="Show all").first.click()
    assert point_at(page, "scale", 0, 0.5).startswith("steps 1 to 20\n")


def test_odd_runs(show):
    assert "No step was taken" in show(training_page([], "none")).inner_text("body")
    for loss in (0.0, -2.0, math.inf):
        page = show(training_page([record(7, loss)], "one"))
        assert point_at(page, "loss", 0.5, 0.5).startswith("step 7\n")
