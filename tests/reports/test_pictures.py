"""What the pictures say, read from the figures before they become pixels."""

import pytest
from matplotlib.text import Text
from support.timelines import Program

import stallwise
from stallwise.analysis.launches.selection import select
from stallwise.analysis.roofline.position import roofline_of
from stallwise.analysis.timeline.scope import scope_of
from stallwise.reports import plot, timeline_plot


@pytest.fixture(autouse=True)
def figures(monkeypatch):
    for module in (plot, timeline_plot):
        monkeypatch.setattr(module, "as_png", lambda figure: figure)


def drawn(path):
    subject = select(stallwise.open_profile(path))
    roofline = roofline_of(subject)
    return roofline, plot.draw(subject.name, roofline, subject=subject)


def line(figure, start):
    (found,) = [each for each in figure.axes[0].lines if each.get_label().strip().startswith(start)]
    return found.get_xydata()


@pytest.mark.parametrize("case", ["box_blur", "tile_gemm"])  # through L1, and through shared memory
def test_the_roof_of_a_full_l1_is_drawn_with_the_kernel_under_it(structure, case):
    roofline, figure = drawn(structure / case / "before.ncu-rep")
    (x, y), _ = line(figure, "L1 and shared memory")
    ((intensity, tflops),) = line(figure, "the kernel, by its bytes")
    assert tflops == pytest.approx(roofline.tflops)
    assert 100 * tflops / (intensity * y / x) == pytest.approx(roofline.limiter_pct)
    assert y / x == pytest.approx(132 * 128 * 1.98e-3, rel=0.06)  # the H200's SMs, bytes a cycle, and clock


def test_a_full_unit_that_moves_no_bytes_is_a_level_roof(zoo):
    roofline, figure = drawn(zoo / "moments/before.ncu-rep")
    assert line(figure, "instruction issue")[:, 1] == pytest.approx(100 * roofline.tflops / roofline.limiter_pct)


def test_a_kernel_without_flops_shows_its_full_unit(zoo):
    roofline, figure = drawn(zoo / "transpose_scatter/before.ncu-rep")
    (axes,) = figure.axes
    figure.draw_without_rendering()
    bars = {label.get_text(): bar.get_width() for label, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)}
    assert bars["L2 cache"] == roofline.limiter_pct == max(bars.values())


def test_a_busy_step_names_what_holds_its_time():
    program = Program(launch_us=1)
    for _ in range(8):
        with program.range("step"):
            for number in range(30):
                program.kernel("attend", 60)
                program.kernel(f"small{number}", 20)
            program.sync()
    figure = timeline_plot.draw_step(scope_of(program.profile()))
    assert figure.axes[-1].get_yticklabels()[0].get_text() == "attend (30)"
    assert "1.8 ms, 75%" in [text.get_text() for text in figure.findobj(Text)]
