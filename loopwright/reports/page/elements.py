"""Build the page as an element tree, so that the serializer escapes all names."""

from collections import Counter
from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element, SubElement

from loopwright.reports.accelerator import is_offloaded
from loopwright.reports.kernel_text import format_source_nodes
from loopwright.terminal import escape_control_characters, format_duration

Report = Mapping[str, Any]

_COLORS = {
    "direct": "#3b7dd8",
    "winograd": "#e08a1e",
    "skip_zeros": "#2a9d72",
    "window": "#b663b0",
    "planar": "#8a9a2b",
    "rows": "#d1503c",
    "generic": "#8a919c",
}
_DEFAULT_COLOR = "#36a9c2"


def add_element(parent: Element, tag: str, text: str = "", /, **attributes: float | str) -> Element:
    """Append a `tag` element to `parent` and return it.

    In the names of `attributes`, a trailing "_" is removed and every other "_" becomes "-".
    """
    serialized = {
        name.rstrip("_").replace("_", "-"): escape_control_characters(x)
        if isinstance(x, str)
        else f"{x:.6g}"
        for name, x in attributes.items()
    }
    element = SubElement(parent, tag, serialized)
    element.text = escape_control_characters(text)
    return element


def format_kernel_time(kernel: Report) -> str:
    return "offloaded" if is_offloaded(kernel) else format_duration(kernel["seconds"])


def get_algorithm_name(kernel: Report) -> str:
    return str(kernel.get("algorithm", "kernel"))


def sum_time_by_algorithm(report: Report) -> dict[str, float]:
    """Return each algorithm's fraction of the time in `report`, in descending order."""
    fractions: Counter[str] = Counter()
    for kernel in report["kernels"]:
        fractions[get_algorithm_name(kernel)] += kernel["share_of_time"]
    return dict(fractions.most_common())


def get_color(algorithm: str) -> str:
    return _COLORS.get(algorithm, _DEFAULT_COLOR)


def add_kernel_link(figure: Element, kernel: Report, detail: str = "") -> Element:
    """Add to `figure` a hyperlink to the table row of `kernel`, with `detail` as its tooltip."""
    link = add_element(
        figure, "a", href=f"#k{kernel['number']}", fill=get_color(get_algorithm_name(kernel))
    )
    time = format_kernel_time(kernel)
    add_element(
        link, "title", f"#{kernel['number']} {format_source_nodes(kernel)}: {detail or time}"
    )
    return link
