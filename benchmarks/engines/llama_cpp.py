"""llama.cpp. Arguments: a float32 GGUF, a type such as Q8_0, and where to write it in that type."""

import os
import sys

import llama_cpp
import numpy as np

from benchmarks.engines import serve

source, kind, path = sys.argv[1:]
quiet = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(quiet, None)
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
assert llama_cpp.llama_model_quantize(source.encode(), path.encode(), settings) == 0

model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
settings = llama_cpp.llama_context_default_params()
settings.n_ctx = 2048
settings.n_threads = settings.n_threads_batch = os.cpu_count()
context = llama_cpp.llama_init_from_model(model, settings)


def generate(prompts: list[list[int]], count: int) -> None:
    (tokens,) = prompts
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
    for _ in range(count):
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, len(ids))) == 0
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        tokens = [int(np.ctypeslib.as_array(logits, (vocab_size,)).argmax())]


serve(generate)
