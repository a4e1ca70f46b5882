"""The profile page's figures, as inline SVG."""

import math
from collections.abc import Iterable, Mapping
from xml.etree.ElementTree import Element

from loopwright.reports.kernel_text import format_shape, format_source_nodes
from loopwright.reports.page.elements import (
    Report,
    add_element,
    add_kernel_link,
    format_kernel_time,
)
from loopwright.terminal import format_size

WIDTH, HEIGHT = 1000, 420
LEFT, RIGHT, TOP, BOTTOM = 84, WIDTH - 24, 14, HEIGHT - 48
ROW_HEIGHT = 20  # of the graph


def draw_roofline(section: Element, report: Report) -> None:
    kernels = [k for k in report["kernels"] if k["gflops"] and k.get("bytes")]
    peak, bandwidth = report["core_peak_gflops"] * report["threads"], report["memory_gbps"]
    ridge = peak / bandwidth
    x_values = _list_decades([ridge / 2, ridge * 2, *(k["flops"] / k["bytes"] for k in kernels)])
    y_values = _list_decades([peak * 1.3, peak / 10, *(k["gflops"] for k in kernels)])

    def scale_x(intensity: float) -> float:
        return _interpolate_position(
            LEFT, RIGHT, math.log(intensity / x_values[0], x_values[-1] / x_values[0])
        )

    def scale_y(gflops: float) -> float:
        return _interpolate_position(
            BOTTOM, TOP, math.log(gflops / y_values[0], y_values[-1] / y_values[0])
        )

    ticks = {scale_x(v): f"{v:g}" for v in x_values}, {scale_y(v): f"{v:g}" for v in y_values}
    figure = _draw_axes(section, ("FLOPs for each byte of arguments", "GFLOP/s"), *ticks)
    start = max(x_values[0], y_values[0] / bandwidth)
    corners = ((start, start * bandwidth), (ridge, peak), (x_values[-1], peak))
    points = " ".join(f"{scale_x(a):.1f},{scale_y(b):.1f}" for a, b in corners)
    add_element(figure, "polyline", points=points, class_="roof")
    roofs = f"{bandwidth:.0f} GB/s, {peak:.0f} GFLOP/s"
    add_element(
        figure, "text", roofs, x=scale_x(ridge) - 12, y=scale_y(peak) - 6, text_anchor="end"
    )
    for kernel in sorted(kernels, key=lambda kernel: -kernel["seconds"]):
        center = {"cx": scale_x(kernel["flops"] / kernel["bytes"]), "cy": scale_y(kernel["gflops"])}
        radius = max(2.5, 36 * math.sqrt(kernel["share_of_time"]))
        add_element(add_kernel_link(figure, kernel), "circle", r=radius, class_="soft", **center)


def draw_graph(section: Element, report: Report) -> None:
    kernels, node_x = report["kernels"], 150
    figure = _add_canvas(section, ROW_HEIGHT * (len(kernels) + 1))
    max_seconds = max((kernel["seconds"] for kernel in kernels), default=0) or 1
    for kernel in kernels:
        end = ROW_HEIGHT * (kernel["number"] + 1)
        for writer in kernel.get("reads", ()):
            start = ROW_HEIGHT * (writer + 1)
            bend = node_x - min(28 * math.sqrt(kernel["number"] - writer - 1), 180)
            path = f"M{node_x},{start} C{bend:.0f},{start} {bend:.0f},{end} {node_x},{end}"
            add_element(figure, "path", d=path, class_="edge")
    for kernel in kernels:
        y, link = ROW_HEIGHT * (kernel["number"] + 1), add_kernel_link(figure, kernel)
        add_element(link, "circle", cx=node_x, cy=y, r=5)
        add_element(
            link,
            "rect",
            x=node_x + 52,
            y=y - 5,
            width=80 * kernel["seconds"] / max_seconds,
            height=10,
        )
        add_element(link, "text", str(kernel["number"]), x=node_x + 44, y=y + 4, text_anchor="end")
        columns = (
            (142, format_kernel_time(kernel), 10),
            (208, "+".join(kernel.get("operators", ())), 32),
            (428, format_shape(kernel), 16),
            (542, format_source_nodes(kernel), 46),
        )
        for left, text, max_length in columns:
            truncated = (
                text
                if len(text) <= max_length
                else text[: max_length - 1] + "\N{HORIZONTAL ELLIPSIS}"
            )
            add_element(link, "text", truncated, x=node_x + left, y=y + 4)


def draw_arena_map(section: Element, report: Report) -> None:
    count, total = len(report["kernels"]), report["arena_bytes"]
    if not total:
        add_element(section, "p", "This model has no temporaries.")
        return

    def scale_x(kernel: float) -> float:
        return _interpolate_position(LEFT, RIGHT, kernel / count)

    def scale_y(offset: float) -> float:
        return _interpolate_position(BOTTOM, TOP, offset / total)

    x_values = {scale_x(n + 0.5): str(n) for n in range(0, count, math.ceil(count / 20))}
    y_values = {scale_y(total * n / 4): format_size(total * n // 4) for n in range(5)}
    figure = _draw_axes(section, ("kernel", "offset"), x_values, y_values)
    for kernel in report["kernels"]:
        for block in kernel.get("blocks", ()):
            left, top = scale_x(block["first"]), scale_y(block["offset"] + block["size"])
            size = {
                "width": scale_x(block["last"] + 1) - left,
                "height": scale_y(block["offset"]) - top,
            }
            link = add_kernel_link(
                figure, kernel, f"{format_size(block['size'])}, until #{block['last']}"
            )
            add_element(link, "rect", x=left, y=top, class_="soft", **size)


def _interpolate_position(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction


def _list_decades(values: Iterable[float]) -> list[float]:
    """Return the consecutive powers of ten that span `values`."""
    exponents = list(map(math.log10, values))
    return [10.0**n for n in range(math.floor(min(exponents)), math.ceil(max(exponents)) + 1)]


def _add_canvas(section: Element, height: float) -> Element:
    return add_element(section, "svg", viewBox=f"0 0 {WIDTH} {height}")


def _draw_axes(
    section: Element,
    names: tuple[str, str],
    x_ticks: Mapping[float, str],
    y_ticks: Mapping[float, str],
) -> Element:
    figure = _add_canvas(section, HEIGHT)
    for x, label in x_ticks.items():
        add_element(figure, "line", x1=x, x2=x, y1=TOP, y2=BOTTOM)
        add_element(figure, "text", label, x=x, y=BOTTOM + 17, text_anchor="middle")
    for y, label in y_ticks.items():
        add_element(figure, "line", x1=LEFT, x2=RIGHT, y1=y, y2=y)
        add_element(figure, "text", label, x=LEFT - 7, y=y + 4, text_anchor="end")
    add_element(figure, "text", names[0], x=(LEFT + RIGHT) / 2, y=HEIGHT - 8, text_anchor="middle")
    rotation = f"translate(14 {(TOP + BOTTOM) / 2}) rotate(-90)"
    add_element(figure, "text", names[1], transform=rotation, text_anchor="middle")
    return figure
