"""`compile` on a language model, `generate`, and the C example, against transformers."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from loopwright import cli
from loopwright_runtime import read_description
from tests.support.board import ROOT
from tests.support.c_programs import link_program, run_program
from tests.support.loopwright.checkpoints import make_checkpoint
from tests.support.relay_like.onnx_models import make_random_array, parse_model

MODEL, TOKENIZER = make_checkpoint()
MAX_LENGTH = 40


def generate_reference(prompt_ids):
    result = MODEL.generate(torch.tensor([prompt_ids]), max_length=MAX_LENGTH, do_sample=False)
    return result[0, len(prompt_ids) :].tolist()


CHAT_IDS = TOKENIZER.apply_chat_template(
    [{"role": "user", "content": "hé"}], add_generation_prompt=True, return_dict=False
)
REPLY_IDS = generate_reference(CHAT_IDS)
# This prompt's continuation reaches a second end token, which only generation_config.json names.
RAW_IDS = TOKENIZER.encode("abc")
END_INDEX, END_ID = next(
    (index, x)
    for index, x in enumerate(generate_reference(RAW_IDS))
    if index and x not in REPLY_IDS
)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generate")
    MODEL.save_pretrained(directory / "tiny")
    (directory / "tiny/generation_config.json").write_text(json.dumps({"eos_token_id": [END_ID]}))
    TOKENIZER.save_pretrained(directory / "tiny")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["compile", f"{directory}/tiny", "--threads", "1", "-o", f"{directory}/m.so"])
    (directory / "tiny").rename(directory / "moved")
    return directory


def generate_json(run_cli, options):
    return json.loads(run_cli(f"generate m.so --threads 1 --json {options}").out)


def test_greedy_reply_equals_that_of_transformers(run_cli):
    report = generate_json(run_cli, "--prompt hé")
    assert (report["prompt_token_ids"], report["token_ids"]) == (CHAT_IDS, REPLY_IDS)
    assert (report["text"], report["stop_reason"]) == (TOKENIZER.decode(REPLY_IDS), "max_length")
    assert generate_json(run_cli, "--prompt hé --max-tokens 3")["token_ids"] == REPLY_IDS[:3]
    notices = run_cli("generate m.so --prompt hé").err
    assert "stopped at the library's max_length of 40" in notices and "tokens/s" in notices


def test_generation_stops_at_an_end_token(run_cli):
    report = generate_json(run_cli, "--prompt abc --raw")
    assert report["token_ids"] == generate_reference(RAW_IDS)[:END_INDEX]
    assert report["stop_reason"] == "end_token"


def test_seed_makes_sampling_repeatable(run_cli):
    options = "--prompt hé --temperature 3 --top-p 0.9 --seed"
    samples = [generate_json(run_cli, f"{options} {seed}")["token_ids"] for seed in (1, 2, 1)]
    assert samples[0] == samples[2] != samples[1]


def test_prompt_may_fill_max_length_but_not_exceed_it(run_cli):
    assert generate_json(run_cli, f"--raw --prompt {'a' * 40}")["stop_reason"] == "max_length"
    result = run_cli(f"generate m.so --raw --prompt {'a' * 41}")
    assert result.code == 2 and "41 tokens, but the library's max_length is 40" in result.err


def test_generate_imports_neither_pytorch_nor_the_compiler(working_directory):
    command = [sys.executable, "-X", "importtime", "-m", "loopwright", "generate", "--prompt=a"]
    result = subprocess.run(
        [*command, working_directory / "m.so"], cwd=ROOT, capture_output=True, check=True
    )
    modules = {line.rpartition(b"|")[2].strip() for line in result.stderr.splitlines()}
    assert b"tokenizers" in modules and not modules & {b"torch", b"transformers", b"tir"}


def test_c_example_generates_the_same_tokens(working_directory):
    source = (ROOT / "examples/generate_tokens.c").read_text()
    program = link_program(source, working_directory)
    cases = [(CHAT_IDS, REPLY_IDS), (RAW_IDS, generate_reference(RAW_IDS)[:END_INDEX])]
    for prompt_ids, expected in cases:
        result = run_program(program, " ".join(map(str, prompt_ids)).encode())
        assert (result.returncode, list(map(int, result.stdout.split()))) == (0, expected)
    assert b"1 to 40 token IDs" in run_program(program, b"1 " * 41).stderr


def test_options_for_another_kind_of_model_are_rejected(run_cli):
    assert "--dim does not apply" in run_cli("compile moved --dim n=1 -o x.so").err
    assert "applies only to a language" in run_cli("compile m.onnx --max-length 8 -o x.so").err
    assert "'.' has no config.json" in run_cli("compile . -o x.so").err
    assert "exceeds the 40 positions" in run_cli("compile moved --max-length 41 -o x.so").err


def test_weights_option_quantizes_any_model(run_cli):
    model = parse_model("(float[2, 256] x) => (float[2, 256] y) { y = MatMul(x, w) }")
    weight, x = make_random_array(256, 256), make_random_array(2, 256)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, "dense.onnx")
    np.save("x.npy", x)
    for name, bit_count, max_error in [("int8", 8, 0.02), ("int4", 4, 0.15)]:
        run_cli(f"compile dense.onnx --weights {name} -o q.so")
        run_cli("run q.so --inputs x.npy --outputs y.npy")
        assert read_description("q.so")["weight_bytes"] < weight.size * (bit_count + 2) / 8
        assert np.linalg.norm(np.load("y.npy") - x @ weight) < max_error * np.linalg.norm(
            x @ weight
        )
    assert "has no tokenizer" in run_cli("generate q.so --prompt a").err
