"""Generates text with llama-cpp-python on kernlet. Usage: llama_cpp_python.py MODEL.gguf PROMPT"""

import sys

from llama_cpp import Llama

import kernlet.ggml

kernlet.ggml.register()
model = Llama(sys.argv[1], n_gpu_layers=-1, flash_attn=True)
print(model(sys.argv[2], max_tokens=32, temperature=0)["choices"][0]["text"])
