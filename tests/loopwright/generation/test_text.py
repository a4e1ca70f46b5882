"""Chat templates, incremental decoding and the printing of generated text."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from loopwright import terminal
from loopwright.generation.chat_template import render_chat_prompt
from loopwright.generation.metadata import GenerationMetadata
from loopwright.generation.text import TextCodec
from loopwright_runtime import UserError
from tests.support.loopwright.checkpoints import make_byte_tokenizer


def make_sentencepiece_tokenizer():
    """Return a tokenizer that falls back to bytes, and strips the first space of a text."""
    tokens = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


@pytest.mark.parametrize("make_tokenizer", [make_byte_tokenizer, make_sentencepiece_tokenizer])
def test_stream_yields_whole_characters(make_tokenizer):
    codec = TextCodec(GenerationMetadata(make_tokenizer().to_str(), None, {}, []))
    prompt_ids = codec.encode_prompt("aé")
    token_ids = codec.encode_prompt(" b<|end|> 日本😀")
    assert list(codec.decode_stream(prompt_ids, token_ids)) == list(" b 日本😀")
    truncated = "".join(codec.decode_stream(prompt_ids, token_ids[:-1]))
    assert truncated.endswith("\ufffd") and truncated.rstrip("\ufffd") == " b 日本"
    for prompt, message in [("", "no tokens"), ("\udcff", "not valid UTF-8")]:
        with pytest.raises(UserError, match=message):
            codec.encode_prompt(prompt)


def test_template_has_the_extensions_of_transformers():
    template = """{% set ns = namespace(n=1) %}{% set ns.n = 2 %}
        {% for x in messages %}{% generation %}{{ bos_token }}{{ dict(a=x.content) | tojson }}
        {%- endgeneration %}{% break %}{% endfor %}{{ ns.n }}{{ strftime_now("%%") }}"""
    assert render_chat_prompt(template, "<é{{", {"bos_token": "^"}) == '^{"a": "<é{{"}2%'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ namespace(__class__=1) }}", "SecurityError"),
    ],
)
def test_failing_template_is_a_user_error(template, message):
    with pytest.raises(UserError, match=message):
        render_chat_prompt(template, "", {})


def test_stream_escapes_only_control_characters(capsys):
    terminal.print_stream(["a\x1b", "[2J\x9b\r", "\u202e\n\t👩\u200d🚀\xa0", ""])
    assert capsys.readouterr().out == "a\\x1b[2J\\x9b\\r\\u202e\n\t👩\u200d🚀\xa0\n"
