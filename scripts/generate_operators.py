"""Write docs/operators.md from the importers' tables: python scripts/generate_operators.py"""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import onnx

from relay_like.frontend.onnx import domains
from relay_like.frontend.onnx import operators as onnx_operators
from relay_like.frontend.pytorch import operators as aten_operators
from relay_like.frontend.pytorch.converters import complex_numbers

OUTPUT_PATH = Path(__file__).parents[1] / "docs/operators.md"
IMPORTERS = ("relay_like.frontend.onnx", "relay_like.frontend.pytorch")
Families = Mapping[str, Mapping[str, Callable[..., object]]]


def format_names(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def format_families(table: Families) -> list[str]:
    """Return the Markdown sections for the operator families in `table`.

    If an importer defines a converter, the first line of its docstring becomes the operator's note.
    """
    parts = []
    for family, converters in table.items():
        notes = defaultdict(list)
        for name, convert in sorted(converters.items()):
            is_importer_function = convert.__module__.startswith(IMPORTERS)
            if is_importer_function and convert.__doc__:
                notes[convert.__doc__.splitlines()[0]].append(f"`{name}`")
        parts += [f"### {family}", format_names(converters)]
        if notes:
            parts.append("\n".join(f"- {', '.join(n)}: {note}" for note, n in notes.items()))
    return parts


def format_remaining_onnx_operators() -> list[str]:
    """Return the Markdown sections for the ONNX operators that have no converter."""
    opset = onnx_operators.MAX_OPSET
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    remaining = {name for name in names if onnx.defs.has(name, opset)} - set(
        onnx_operators.CONVERTERS
    )
    unsupported = defaultdict(list)
    for name in sorted(remaining):
        if isinstance(
            onnx_operators.find_standard_schema(name, opset), onnx_operators.UnsupportedOperator
        ):
            unsupported[onnx_operators.REJECTION_REASONS.get(name, "it is not implemented")].append(
                name
            )
            remaining.remove(name)
    rows = [
        f"| {reason} | {', '.join(f'`{n}`' for n in group)} |"
        for reason, group in unsupported.items()
    ]
    return [
        "### Expanded from the standard's function bodies",
        format_names(remaining),
        "### Unsupported",
        "\n".join(["| Reason | Operators |", "|---|---|", *rows]),
    ]


def generate_page() -> str:
    opsets = f"{onnx_operators.MIN_OPSET} to {onnx_operators.MAX_OPSET}"
    parts = [
        "# Operators",
        "`python scripts/generate_operators.py` writes this page from the importers' tables.\n"
        "[Importing](importing.md) has the options and limits.",
        "## ONNX",
        f"Opsets {opsets} of the default domain. An input that determines a shape (axes, sizes,\n"
        "pads, `k`) must depend only on constants and other shapes.",
        *format_families(onnx_operators.FAMILIES),
        *format_families(
            {
                f"{family}, in the {f'`{domain}`' if domain else 'default'} domain": converters
                for (domain, family), converters in domains.FAMILIES.items()
            }
        ),
        *format_remaining_onnx_operators(),
        "## PyTorch",
        "These are ATen operators after `torch.export` has decomposed the rest into them. A name\n"
        "without an overload matches all of its overloads.",
        *format_families(aten_operators.FAMILIES),
        *format_families({"Of complex tensors": complex_numbers.CONVERTERS}),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_page())
