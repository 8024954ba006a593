from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from analytics.charts import (
    Axis,
    ColumnSeries,
    Line,
    build_column_chart,
    build_line_chart,
    render_svg_document,
)

# Rounded, because an axis cannot resolve the difference between adjacent floats.
COORDINATES = st.floats(-1e9, 1e9).map(lambda value: float(f"{round(value, 9):.6g}"))


def find_elements(chart, tag):
    document = ElementTree.fromstring(render_svg_document(chart))
    return list(document.iter(f"{{http://www.w3.org/2000/svg}}{tag}"))


def get_percentages(element, *attributes):
    return tuple(float(element.get(attribute).removesuffix("%")) for attribute in attributes)


def test_labels_are_escaped():
    label = '<script>&"'
    chart = build_line_chart([Line(label, [(0, 1)])], x=Axis(label), y=Axis(label), title=label)
    assert [element.text for element in find_elements(chart, "text")].count(label) == 4
    assert not find_elements(chart, "script")


def test_points_are_scaled_linearly():
    chart = build_line_chart([Line("a", [(0, 0), (2, 0.25), (10, 1)])], x=Axis(), y=Axis())
    centers = [get_percentages(circle, "cx", "cy") for circle in find_elements(chart, "circle")]
    assert centers == [(0, 100), (20, 75), (100, 0)]


def test_column_series_are_stacked():
    all_series = [ColumnSeries("a", [2, 0], 0), ColumnSeries("b", [3, 1], 1)]
    chart = build_column_chart(["x", "y"], all_series, y=Axis())
    # Only data rectangles have a child element, their tooltip.
    rectangles = [rectangle for rectangle in find_elements(chart, "rect") if len(rectangle)]
    extents = [get_percentages(rectangle, "y", "height") for rectangle in rectangles]
    assert extents == [(60, 40), (0, 60), (80, 20)]


@given(st.lists(st.tuples(COORDINATES, COORDINATES), max_size=8))
def test_every_point_is_inside_the_plot_area(points):
    circles = find_elements(build_line_chart([Line("a", points)], x=Axis(), y=Axis()), "circle")
    assert len(circles) == len(points)
    assert all(0 <= percent <= 100 for circle in circles for percent in get_percentages(circle, "cx", "cy"))
