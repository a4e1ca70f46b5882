"""Generate text with a compiled language model. This needs neither PyTorch nor transformers."""
