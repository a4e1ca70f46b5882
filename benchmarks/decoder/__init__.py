"""Prefill and decode of a language model, against llama.cpp and ONNX Runtime GenAI."""
