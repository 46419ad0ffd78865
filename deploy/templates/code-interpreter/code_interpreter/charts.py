"""Reads the data back out of a matplotlib figure, in the shapes of the SDK's chart types."""

import math
import re
from typing import Any

from matplotlib import category, dates
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import PathPatch, Wedge

Chart = dict[str, Any]
Points = list[tuple[float, float]]

# A label's unit is at its end, as in "Time (s)" or "Time [s]".
UNIT = re.compile(r"\s[(\[]([^()\[\]]+)[)\]]$")


def describe_figure(figure: Any) -> Chart | None:
    charts = [describe_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) <= 1:
        return charts[0] if charts else None
    title = figure.texts[0].get_text() if figure.texts else None
    return {"type": "superchart", "title": title, "elements": charts}


def describe_axes(axes: Any) -> Chart:
    found = pie(axes) or bars(axes) or boxes(axes) or lines(axes) or scatter(axes)
    return {"type": "unknown", "title": axes.get_title() or None, "elements": []} | (found or {})


def pie(axes: Any) -> Chart | None:
    elements = [
        {"label": wedge.get_label(), "angle": float(abs(wedge.theta2 - wedge.theta1)), "radius": wedge.r}
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def bars(axes: Any) -> Chart | None:
    groups = [container for container in axes.containers if isinstance(container, BarContainer)]
    if not groups:
        return None
    horizontal = groups[0].orientation == "horizontal"
    elements = []
    for number, group in enumerate(groups):
        for bar, value in zip(group.patches, group.datavalues, strict=True):
            start, width = (bar.get_y(), bar.get_height()) if horizontal else (bar.get_x(), bar.get_width())
            label = label_at(axes.yaxis if horizontal else axes.xaxis, start + width / 2)
            elements.append({"label": label, "group": series_name(group, "Group", number), "value": value})
    return axis_labels(axes, swapped=horizontal) | {"type": "bar", "elements": elements}


def boxes(axes: Any) -> Chart | None:
    """Recognizes a box plot by its shapes, since matplotlib keeps no record of having drawn one."""
    outlines = [patch.get_path().vertices[:5] for patch in axes.patches if isinstance(patch, PathPatch)]
    outlines += [line.get_xydata() for line in axes.lines if len(line.get_xydata()) == 5 and not is_dots(line)]
    strokes = [line.get_xydata() for line in axes.lines if len(line.get_xydata()) == 2 and not is_dots(line)]
    dots = [point for line in axes.lines if is_dots(line) and line.get_marker() != "^" for point in line.get_xydata()]
    for horizontal in (False, True):
        axis = axes.yaxis if horizontal else axes.xaxis
        turned = [upright(stroke, horizontal) for stroke in strokes]
        elements = [box(upright(outline, horizontal), turned, upright(dots, horizontal), axis) for outline in outlines]
        if elements and all(elements):
            return axis_labels(axes, swapped=horizontal) | {"type": "box_and_whisker", "elements": elements}
    return None


def upright(points: Any, horizontal: bool) -> Points:
    return [(float(y), float(x)) if horizontal else (float(x), float(y)) for x, y in points]


def box(outline: Points, strokes: list[Points], dots: Points, axis: Any) -> Chart | None:
    xs, ys = sorted({x for x, _ in outline}), sorted({y for _, y in outline})
    if len(xs) != 2 or len(ys) > 2 or outline[0] != outline[-1]:
        return None
    centre = sum(xs) / 2

    def centred(x: float) -> bool:
        return math.isclose(x, centre, abs_tol=(xs[1] - xs[0]) * 1e-6)

    whiskers = [y for stroke in strokes if all(centred(x) for x, _ in stroke) for _, y in stroke]
    medians = [stroke[0][1] for stroke in strokes if sorted(x for x, _ in stroke) == xs]
    if len(whiskers) != 4 or not medians:
        return None
    return {
        "label": label_at(axis, centre),
        "min": min(whiskers),
        "first_quartile": ys[0],
        "median": medians[0],
        "third_quartile": ys[-1],
        "max": max(whiskers),
        "outliers": [y for x, y in dots if centred(x)],
    }


def is_dots(line: Any) -> bool:
    return bool(line.get_linestyle() == "None")


def lines(axes: Any) -> Chart | None:
    # A line that axhline or axvline has drawn across the axes is not data.
    series = [(line, line.get_xydata()) for line in axes.lines if line.get_transform() == axes.transData]
    return point_chart(axes, "line", "Line", series)


def scatter(axes: Any) -> Chart | None:
    series = [(dots, dots.get_offsets()) for dots in axes.collections if isinstance(dots, PathCollection)]
    return point_chart(axes, "scatter", "Group", series)


def point_chart(axes: Any, kind: str, noun: str, series: list[tuple[Any, Any]]) -> Chart | None:
    if not series:
        return None
    chart = axis_labels(axes, swapped=False) | {"type": kind}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        ticks = axis.get_majorticklocs()
        chart[f"{name}_scale"] = scale_of(axis)
        chart[f"{name}_ticks"] = list(ticks) if scale_of(axis) == "categorical" else values_on(axis, ticks)
        chart[f"{name}_tick_labels"] = tick_labels(axis)
    chart["elements"] = [
        {
            "label": series_name(artist, noun, number),
            "points": list(zip(values_on(axes.xaxis, points[:, 0]), values_on(axes.yaxis, points[:, 1]), strict=True)),
        }
        for number, (artist, points) in enumerate(series)
    ]
    return chart


def scale_of(axis: Any) -> str:
    if isinstance(axis.units, category.UnitData):
        return "categorical"
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    return "datetime" if "Date" in type(converter).__name__ else str(axis.get_scale())


def values_on(axis: Any, numbers: Any) -> list[Any]:
    """Turns positions on an axis back into the dates or the names that they stand for."""
    match scale_of(axis):
        case "datetime":
            return [dates.num2date(number).isoformat() for number in numbers]
        case "categorical":
            return list(axis.get_major_formatter().format_ticks(numbers))
    return list(numbers)


def tick_labels(axis: Any) -> list[str]:
    return [str(label) for label in axis.get_major_formatter().format_ticks(axis.get_majorticklocs())]


def label_at(axis: Any, position: float) -> str:
    """Names a bar or a box: by the nearest tick where ticks are names, and otherwise by its position."""
    if scale_of(axis) == "datetime":
        return str(values_on(axis, [position])[0])
    if scale_of(axis) == "categorical" or type(axis.get_major_locator()).__name__ == "FixedLocator":
        ticks = zip(axis.get_majorticklocs(), tick_labels(axis), strict=True)
        return min(ticks, key=lambda tick: abs(tick[0] - position), default=(0, ""))[1]
    return f"{position:.12g}"


def series_name(artist: Any, noun: str, number: int) -> str:
    label = str(artist.get_label() or "_")
    # matplotlib's own labels start with an underscore.
    return f"{noun} {number}" if label.startswith("_") else label


def axis_labels(axes: Any, *, swapped: bool) -> Chart:
    """In a chart that lies on its side, x is still the axis of the names."""
    labels: Chart = {}
    for name, text in zip("yx" if swapped else "xy", (axes.get_xlabel(), axes.get_ylabel()), strict=True):
        unit = UNIT.search(text)
        labels |= {f"{name}_label": text or None, f"{name}_unit": unit[1] if unit else None}
    return labels
