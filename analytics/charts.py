"""SVG charts, to embed in an HTML page or write as standalone documents.

Coordinates are percentages and sizes are pixels, so a chart scales to any width without scaling its text.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

COLOR_COUNT = 8
CHART_CSS = Markup("""
:root { --surface: #fff; --text: #1b2230; --text-muted: #5d6779; --border: #e3e7ee;
  --color-0: #1fa391; --color-1: #3d7be0; --color-2: #8f5bd6; --color-3: #e5812b;
  --color-4: #d6537e; --color-5: #7f9c2a; --color-6: #96694a; --color-7: #8993a4 }
@media (prefers-color-scheme: dark) {
  :root { --surface: #181d27; --text: #e8ecf3; --text-muted: #9ba6b8; --border: #2b3342;
    --color-0: #35c2ae; --color-1: #639bf5; --color-2: #ad85ea; --color-3: #f3a052;
    --color-4: #ee7ba1; --color-5: #a5c24c; --color-6: #c0946f; --color-7: #7d889b } }
.color-0 { color: var(--color-0) } .color-1 { color: var(--color-1) }
.color-2 { color: var(--color-2) } .color-3 { color: var(--color-3) }
.color-4 { color: var(--color-4) } .color-5 { color: var(--color-5) }
.color-6 { color: var(--color-6) } .color-7 { color: var(--color-7) }
svg text { font: 12px system-ui, sans-serif; fill: var(--text-muted) }
svg .heading { font-size: 16px; font-weight: 600; fill: var(--text) }
svg .gridline { stroke: var(--border) }
svg .marker { stroke: var(--text-muted); stroke-dasharray: 3 3 }
svg .dashed { stroke-dasharray: 5 4 }
svg polyline { fill: none; stroke: currentColor; stroke-width: 2; vector-effect: non-scaling-stroke }
""")
# A line with more points is drawn without a circle at each point.
_MAX_CIRCLES = 32


@dataclass(frozen=True)
class Axis:
    label: str = ""
    formatter: Callable[[float], str] = "{:g}".format
    minimum: float | None = None  # None: the data's minimum
    maximum: float | None = None  # None: the data's maximum


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[tuple[float, float]]  # a single point is drawn as a circle
    dashed: bool = False
    color: int | None = None  # palette index; None: the line's index in the chart


@dataclass(frozen=True)
class ColumnSeries:
    name: str
    values: Sequence[float]  # one value per column
    color: int  # palette index


@dataclass(frozen=True)
class Chart:
    """`plot` fills the plot area and its axis labels overflow it, so the container must leave margins."""

    title: str
    plot: Markup
    legend: Sequence[tuple[str, int]]  # (name, palette index)


class _Scale:
    """Maps data values to percentages of an axis.

    The range is extended to the nearest round ticks. If `tight`, it is extended by at most 5% per side.
    """

    def __init__(self, axis: Axis, values: Sequence[float], *, tight: bool = False) -> None:
        minimum = min(values, default=0) if axis.minimum is None else axis.minimum
        maximum = max(values, default=1) if axis.maximum is None else axis.maximum
        span = maximum - minimum if maximum > minimum else abs(minimum) or 1
        magnitude = 10 ** math.floor(math.log10(span / 5))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * 5.001 >= span)
        first_index = math.floor(minimum / step + 1e-9)
        last_index = max(math.ceil(maximum / step - 1e-9), first_index + 1)
        self.ticks = [float(f"{index * step:.12g}") for index in range(first_index, last_index + 1)]
        self._minimum = self.ticks[0]
        self._maximum = self.ticks[-1]
        if tight and maximum > minimum:
            self._minimum = max(self._minimum, minimum - span / 20)
            self._maximum = min(self._maximum, maximum + span / 20)
            self.ticks = [tick for tick in self.ticks if self._minimum <= tick <= self._maximum]

    def to_percent(self, value: float) -> float:
        return round(100 * (value - self._minimum) / (self._maximum - self._minimum), 2)


def build_line_chart(
    lines: Sequence[Line], *, x: Axis, y: Axis, title: str = "", x_markers: Sequence[float] = ()
) -> Chart:
    """Plot `lines`, with a dashed vertical line at each value of `x_markers`."""
    points = [point for line in lines for point in line.points]
    x_scale = _Scale(x, [*(x_value for x_value, _ in points), *x_markers], tight=True)
    y_scale = _Scale(y, [y_value for _, y_value in points])
    legend = [(line.name, index if line.color is None else line.color) for index, line in enumerate(lines)]
    x_ticks = [(x_scale.to_percent(tick), x.formatter(tick)) for tick in x_scale.ticks]
    elements = [_render_axes(x.label, x_ticks, y, y_scale)]
    for marker in x_markers:
        left = f"{x_scale.to_percent(marker)}%"
        elements.append(_render_element("line", class_="marker", x1=left, x2=left, y2="100%"))
    for line, (_, color) in zip(lines, legend, strict=True):
        scaled_points = [
            (
                x_scale.to_percent(x_value),
                100 - y_scale.to_percent(y_value),
                f"{x.formatter(x_value)}, {y.formatter(y_value)}",
            )
            for x_value, y_value in line.points
        ]
        elements.append(_render_group(color, _render_line(line, scaled_points)))
    return Chart(title, Markup().join(elements), legend)


def build_column_chart(
    labels: Sequence[str], all_series: Sequence[ColumnSeries], *, y: Axis, title: str = ""
) -> Chart:
    """Plot one column per label, stacking `all_series` from the bottom up."""
    column_totals = map(sum, zip(*(series.values for series in all_series), strict=True))
    y_scale = _Scale(y, [0, *column_totals])
    column_width = 100 / max(len(labels), 1)
    x_ticks = [((index + 0.5) * column_width, labels[index]) for index in _select_label_indexes(labels)]
    elements = [_render_axes("", x_ticks, y, y_scale)]
    column_tops = [100.0] * len(labels)
    for series in all_series:
        rectangles = []
        for index, value in enumerate(series.values):
            height = y_scale.to_percent(value)
            column_tops[index] -= height
            if value:
                left = (index + 0.1) * column_width
                tooltip = f"{labels[index]}, {series.name}: {y.formatter(value)}"
                rectangles.append(
                    _render_rectangle(left, column_tops[index], 0.8 * column_width, height, tooltip)
                )
        elements.append(_render_group(series.color, rectangles))
    return Chart(title, Markup().join(elements), [(series.name, series.color) for series in all_series])


def render_stacked_bar(segments: Iterable[tuple[str, float, int]]) -> Markup:
    """Render a horizontal bar for a table cell. A segment is (tooltip, fraction of width, palette index)."""
    left = 0.0
    groups = []
    for tooltip, fraction, color in segments:
        groups.append(_render_group(color, [_render_rectangle(left, 0, 100 * fraction, 100, tooltip)]))
        left += 100 * fraction
    return _render_element("svg", Markup().join(groups), class_="bar", role="img")


def render_svg_document(chart: Chart, width: int = 760, height: int = 460) -> str:
    """Render `chart` as a standalone SVG document. The legend is added below `height`, in two columns."""
    elements = [
        _render_element("style", CHART_CSS),
        _render_element("rect", width="100%", height="100%", style="fill: var(--surface)"),
        _render_element("text", chart.title, class_="heading", x=16, y=28),
        _render_element(
            "svg", chart.plot, x=72, y=72, width=width - 104, height=height - 140, overflow="visible"
        ),
    ]
    for index, (name, color) in enumerate(chart.legend):
        row, column = divmod(index, 2)
        left = 72 + column * (width - 100) // 2
        baseline = height + row * 20
        swatch = _render_element("rect", x=left, y=baseline - 10, width=10, height=10, rx=2)
        label = _render_element("text", name, x=left + 16, y=baseline)
        elements.append(_render_group(color, [swatch, label]))
    total_height = height + math.ceil(len(chart.legend) / 2) * 20
    document = _render_element(
        "svg",
        Markup().join(elements),
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=total_height,
        viewBox=f"0 0 {width} {total_height}",
    )
    return f"{document}\n"


def _select_label_indexes(labels: Sequence[str]) -> range:
    """Return evenly spaced indexes of as many `labels` as fit the width of a phone screen."""
    max_label_count = 4 if max(map(len, labels), default=0) <= 6 else 3
    stride = math.ceil(len(labels) / max_label_count) or 1
    return range((stride - 1) // 2, len(labels), stride)


def _render_axes(x_label: str, x_ticks: Sequence[tuple[float, str]], y: Axis, y_scale: _Scale) -> Markup:
    elements = [
        _render_element("text", y.label, x=-48, y=-16),
        _render_element("text", x_label, x="50%", y="100%", dy=38, text_anchor="middle"),
    ]
    for tick in y_scale.ticks:
        top = f"{100 - y_scale.to_percent(tick):.2f}%"
        elements.append(_render_element("line", class_="gridline", x2="100%", y1=top, y2=top))
        elements.append(_render_element("text", y.formatter(tick), x=-8, y=top, dy=4, text_anchor="end"))
    for left, label in x_ticks:
        elements.append(
            _render_element("text", label, x=f"{left:.2f}%", y="100%", dy=18, text_anchor="middle")
        )
    return Markup().join(elements)


def _render_line(line: Line, points: Sequence[tuple[float, float, str]]) -> Iterator[Markup]:
    """Yield the elements of `line`. Each of `points` is (left percent, top percent, formatted values)."""
    coordinates = [f"{left:.2f},{top:.2f}" for left, top, _ in points] if len(points) > 1 else []
    polyline = _render_element(
        "polyline", points=" ".join(dict.fromkeys(coordinates)), class_="dashed" if line.dashed else "solid"
    )
    # <polyline> does not accept percentages, so it is nested in a 100x100 viewBox that is stretched to fit.
    yield _render_element(
        "svg", polyline, viewBox="0 0 100 100", preserveAspectRatio="none", overflow="visible"
    )
    if len(points) == 1 or (len(points) <= _MAX_CIRCLES and not line.dashed):
        radius = 3 if len(points) > 1 else 4.5
        for left, top, formatted_values in points:
            tooltip = _render_element("title", f"{line.name}: {formatted_values}")
            yield _render_element("circle", tooltip, cx=f"{left:.2f}%", cy=f"{top:.2f}%", r=radius)


def _render_rectangle(left: float, top: float, width: float, height: float, tooltip: str) -> Markup:
    return _render_element(
        "rect",
        _render_element("title", tooltip),
        x=f"{left:.2f}%",
        y=f"{top:.2f}%",
        width=f"{width:.2f}%",
        height=f"{height:.2f}%",
    )


def _render_group(color: int, elements: Iterable[Markup]) -> Markup:
    css_class = f"color-{color % COLOR_COUNT}"
    return _render_element("g", Markup().join(elements), class_=css_class, fill="currentColor")


def _render_element(tag: str, content: str = "", **attributes: object) -> Markup:
    """Render an XML element. `content` and attribute values are escaped unless they are `Markup`."""
    rendered_attributes = Markup().join(
        Markup(' {}="{}"').format(name.strip("_").replace("_", "-"), value)
        for name, value in attributes.items()
    )
    return Markup("<{0}{1}>{2}</{0}>").format(tag, rendered_attributes, content)
