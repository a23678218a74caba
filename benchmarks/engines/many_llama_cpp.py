"""llama.cpp on many sequences: a shared prefix is run once, and a finished one leaves the batch.

Arguments: a float32 GGUF, a type such as Q8_0, where to write it in that type, and the ending id.
"""

import sys
from typing import NamedTuple

import llama_cpp

from benchmarks.engines import serve
from benchmarks.engines.llama_model import LlamaModel

BATCH_TOKENS = 2048

source, kind, path, ending_id = sys.argv[1:]
# A unified cache holds a shared prefix once. It has room for the largest workload.
model = LlamaModel(
    source, kind, path, n_ctx=8192, n_seq_max=64, n_batch=BATCH_TOKENS, kv_unified=True
)
batch = llama_cpp.llama_batch_init(BATCH_TOKENS, 0, 1)


class Entry(NamedTuple):
    row: int
    position: int
    token: int
    is_last: bool  # Of its row so far, so the next token is wanted.


def next_tokens(entries: list[Entry]) -> list[Entry]:
    """Run the entries, and return the one that follows each row's last."""
    following = []
    for first in range(0, len(entries), BATCH_TOKENS):
        part = entries[first : first + BATCH_TOKENS]
        batch.n_tokens = len(part)
        for index, entry in enumerate(part):
            batch.token[index] = entry.token
            batch.pos[index] = entry.position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = entry.row
            batch.logits[index] = entry.is_last
        model.decode(batch)
        for index, entry in enumerate(part):
            if entry.is_last:
                following.append(Entry(entry.row, entry.position + 1, model.likeliest(index), True))
    return following


def entries_of(row: int, prompt: list[int]) -> list[Entry]:
    last = len(prompt) - 1
    return [Entry(row, position, token, position == last) for position, token in enumerate(prompt)]


def shared_length(prompts: list[list[int]]) -> int:
    """Each prompt keeps its last token, for the logits that follow it."""
    max_length = min(map(len, prompts)) - 1
    for position in range(max_length):
        if len({prompt[position] for prompt in prompts}) > 1:
            return position
    return max_length


def generate(prompts: list[list[int]], limit: int) -> int:
    llama_cpp.llama_memory_clear(model.memory, False)
    shared = shared_length(prompts)
    next_tokens(entries_of(0, prompts[0])[:shared])
    for row in range(1, len(prompts)):
        llama_cpp.llama_memory_seq_cp(model.memory, 0, row, -1, -1)
    entries = []
    for row, prompt in enumerate(prompts):
        entries += entries_of(row, prompt)[shared:]
    count = 0
    for _ in range(limit):
        picked = next_tokens(entries)
        count += len(picked)
        entries = [entry for entry in picked if entry.token != int(ending_id)]
    return count


serve(generate)
