"""A tiny language model with random weights, and its tokenizer."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def make_byte_tokenizer():
    """Return a tokenizer with a token for each byte, and the special token "<|end|>"."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({x: index for index, x in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


def make_checkpoint():
    """Return a model with 40 positions, and a tokenizer with a chat template."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=257,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=40,
        initializer_range=0.5,
        eos_token_id=256,
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=make_byte_tokenizer(),
        eos_token="<|end|>",
        chat_template="Q:{{ messages[0].content + eos_token }}{{ 'A:' if add_generation_prompt }}",
    )
    return transformers.LlamaForCausalLM(config).eval(), tokenizer
