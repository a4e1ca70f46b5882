"""Render a checkpoint's Jinja chat template, which is untrusted, in a sandbox."""

import json
import time
from collections.abc import Mapping
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from loopwright_runtime import UserError


class _GenerationTag(Extension):
    """`{% generation %}`, which marks the assistant's text for training, and has no effect here."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _PublicNamespace(Namespace):
    """A namespace in which a template cannot define the special attributes that Python calls."""

    def __init__(self, /, *mappings: Any, **values: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*mappings, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the namespace attribute {name!r} starts with an underscore")
        Namespace.__setitem__(self, name, value)


def render_chat_prompt(template: str, prompt: str, special_tokens: Mapping[str, str]) -> str:
    """Return the text of a conversation with the user message `prompt`, up to the model's reply."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _format_json
    environment.globals.update(
        dict=lambda *mappings, **values: dict(*mappings, **values),  # The type has more methods.
        namespace=_PublicNamespace,
        raise_exception=_raise_template_error,
        strftime_now=lambda pattern: time.strftime(pattern),
    )
    try:
        return environment.from_string(template).render(
            special_tokens,
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
        )
    except Exception as error:  # A template's expressions can raise any exception.
        raise UserError(
            f"the model's chat template failed ({type(error).__name__}: {error}): format the "
            "prompt yourself, and pass --raw"
        ) from None


def _format_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Return `value` as JSON, without the HTML escapes of Jinja's own filter."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)
