"""The profile page's accelerator sections: counters, and a timeline of the three modules."""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from loopwright.reports.accelerator import COUNTER_HEADINGS, format_counter_cells
from loopwright.reports.page.elements import Report, add_element
from loopwright_runtime.vta.report import RunReport, Span

_MODULES = ("load", "compute", "store")
_COLORS = {
    "GEMM": "#2a9d72",
    "ALU": "#e08a1e",
    "RESET": "#8a919c",
    "LOAD": "#3b7dd8",
    "STORE": "#b663b0",
}
_WIDTH, _LEFT, _RIGHT = 1000, 70, 988
_LANE_HEIGHT, _TITLE_HEIGHT = 13, 24
_RESOLUTION = 0.05  # in pixels: a smaller gap between equal operations is not drawn


def add_accelerator_sections(body: Element, report: Report, runs: Sequence[RunReport]) -> None:
    """Add the accelerator `report`, whose layers have the timelines of `runs`, to `body`."""
    add_element(body, "h2", f"Accelerator {report['name']}")
    add_element(
        body, "p", "Simulated cycles, steps and bytes. The other sections time only the CPU."
    )
    table = add_element(add_element(body, "section"), "table", class_="counters")
    header = add_element(add_element(table, "thead"), "tr")
    for heading in ("#", *COUNTER_HEADINGS, "source nodes"):
        add_element(header, "th", heading)
    rows = add_element(table, "tbody")
    for layer in (*report["layers"], {**report, "number": "all", "sources": ()}):
        row = add_element(rows, "tr")
        for cell in (str(layer["number"]), *format_counter_cells(layer)):
            add_element(row, "td", cell)
        add_element(row, "td", ", ".join(layer["sources"]), class_="names")
    add_element(body, "h2", "Timeline")
    add_element(body, "p", "When each module is busy. Each layer is scaled to the full width.")
    legend = add_element(body, "div", class_="legend")
    for operation, color in _COLORS.items():
        add_element(legend, "span", operation, style=f"border-color:{color}")
    layer_height = _TITLE_HEIGHT + len(_MODULES) * _LANE_HEIGHT
    view_box = f"0 0 {_WIDTH} {layer_height * len(runs) + _LANE_HEIGHT}"
    figure = add_element(add_element(body, "section"), "svg", viewBox=view_box)
    for index, (layer, run) in enumerate(zip(report["layers"], runs, strict=True)):
        _draw_timeline(figure, index * layer_height + _TITLE_HEIGHT, layer, run)


def _draw_timeline(figure: Element, top: int, layer: Report, run: RunReport) -> None:
    cycle_count = run.counters["cycle_count"]
    title = f"#{layer['number']} {', '.join(layer['sources'][:1])}: {cycle_count:,} cycles"
    add_element(figure, "text", title, x=_LEFT, y=top - 5)
    scale = (_RIGHT - _LEFT) / cycle_count
    for lane, module in enumerate(_MODULES):
        y = top + (lane + 0.5) * _LANE_HEIGHT
        add_element(figure, "text", module, x=_LEFT - 6, y=y + 4, text_anchor="end")
        spans = [span for span in run.timeline if span.module == module]
        for operation, intervals in _merge_spans(spans, _RESOLUTION / scale).items():
            path = "".join(
                f"M{_LEFT + start * scale:.1f},{y}H{_LEFT + end * scale:.1f}"
                for start, end in intervals
            )
            color = _COLORS[operation]
            add_element(figure, "path", d=path, stroke=color, stroke_width=_LANE_HEIGHT - 2)


def _merge_spans(spans: Sequence[Span], max_gap: float) -> dict[str, list[list[int]]]:
    """Return the [start, end] intervals of each operation in `spans`, which are in order."""
    intervals = defaultdict[str, list[list[int]]](list)
    for span in spans:
        if (operation := span.mnemonic.split()[0]) in _COLORS:
            merged = intervals[operation]
            if merged and span.start - merged[-1][1] <= max_gap:
                merged[-1][1] = span.end
            else:
                merged.append([span.start, span.end])
    return intervals
