"""Render a profile as one HTML page, with no scripts or external resources."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from loopwright.reports.kernel_text import format_algorithm, format_shape
from loopwright.reports.page.accelerator import add_accelerator_sections
from loopwright.reports.page.elements import (
    Report,
    add_element,
    format_kernel_time,
    get_algorithm_name,
    get_color,
    sum_time_by_algorithm,
)
from loopwright.reports.page.figures import draw_arena_map, draw_graph, draw_roofline
from loopwright.terminal import format_count, format_duration, format_size
from loopwright_runtime.vta import RunReport

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_profile_page(
    name: str, report: Report, accelerator_runs: Sequence[RunReport] = ()
) -> bytes:
    """Return the UTF-8 HTML page for the profile `report` of the model `name`."""
    page = Element("html", lang="en")
    head = add_element(page, "head")
    add_element(head, "meta", charset="utf-8")
    add_element(
        head, "meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY
    )
    add_element(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add_element(head, "title", f"{name}: profile")
    add_element(head, "style").text = Path(__file__).with_name("style.css").read_text("utf-8")
    body = add_element(page, "body")
    add_element(body, "h1", name)
    add_element(body, "p", f"{report['target']}, {format_count(report['threads'], 'thread')}")
    _add_summary(body, report)
    if accelerator_runs:
        add_accelerator_sections(body, report["accelerator"], accelerator_runs)
    sections = (
        (
            "Kernels by time",
            "FLOPs come from the definition, so Winograd and zero skipping can exceed the peak.",
            _add_kernel_table,
        ),
        (
            "Roofline",
            "Area is time. The roofs are measured: fp32 multiply-adds, and main memory. A kernel "
            "lies above them if its data stays in cache, or it does fewer or narrower multiplies.",
            draw_roofline,
        ),
        (
            "Graph",
            "Kernels in the order that they run. Lines lead up to those whose results they read.",
            draw_graph,
        ),
        (
            "Arena",
            "Each block is a temporary, from the kernel that writes it to the last that reads it.",
            draw_arena_map,
        ),
    )
    for title, caption, draw in sections:
        add_element(body, "h2", title)
        add_element(body, "p", caption)
        draw(add_element(body, "section"), report)
    return f"<!DOCTYPE html>\n{tostring(page, 'unicode', method='html')}\n".encode()


def _add_summary(body: Element, report: Report) -> None:
    statistics = {
        "on the CPU" if "accelerator" in report else "in all kernels": format_duration(
            report["seconds"]
        ),
        "kernels": str(len(report["kernels"])),
        "GFLOP/s": f"{report['gflops']:.1f}",
        "of the peak": f"{report['share_of_peak']:.0%}",
        "weights": format_size(report["weight_bytes"]),
        "arena": format_size(report["arena_bytes"]),
    }
    cards = add_element(body, "div", class_="facts")
    for label, value in statistics.items():
        add_element(add_element(cards, "div", value), "small", label)
    legend = add_element(body, "div", class_="legend")
    for algorithm, fraction in sum_time_by_algorithm(report).items():
        add_element(
            legend,
            "span",
            f"{algorithm} {fraction:.0%}",
            style=f"border-color:{get_color(algorithm)}",
        )


def _add_kernel_table(section: Element, report: Report) -> None:
    table = add_element(section, "table")
    row = add_element(add_element(table, "thead"), "tr")
    for heading in (
        "#",
        "time",
        "share",
        "GFLOP/s",
        "of peak",
        "",
        "algorithm",
        "result",
        "source nodes",
    ):
        add_element(row, "th", heading)
    rows = add_element(table, "tbody")
    max_fraction = max((kernel["share_of_time"] for kernel in report["kernels"]), default=0) or 1
    for kernel in sorted(report["kernels"], key=lambda kernel: -kernel["seconds"]):
        row = add_element(rows, "tr", id=f"k{kernel['number']}")
        add_element(row, "td", str(kernel["number"]))
        add_element(row, "td", format_kernel_time(kernel))
        add_element(row, "td", f"{kernel['share_of_time']:.1%}")
        add_element(row, "td", f"{kernel['gflops']:.1f}")
        add_element(row, "td", f"{kernel['share_of_peak']:.0%}")
        color = get_color(get_algorithm_name(kernel))
        bar = f"width:{kernel['share_of_time'] / max_fraction:.1%};background:{color}"
        add_element(add_element(row, "td", class_="bar"), "div", style=bar)
        tuning = kernel.get("tuning", "not tuned")
        add_element(
            row,
            "td",
            get_algorithm_name(kernel),
            title=f"{format_algorithm(kernel, knobs=True)}; {tuning}",
        )
        add_element(row, "td", format_shape(kernel))
        add_element(row, "td", ", ".join(kernel.get("sources", ())), class_="names")
