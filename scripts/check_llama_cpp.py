"""Run our exports in llama.cpp itself: the same ids, the same greedy tokens and the same stops.

python -m scripts.check_llama_cpp path/to/llama-server [--converter convert_hf_to_gguf.py]

It needs the `test` extra. Expected values come from transformers and the tokenizers' libraries.
"""

import argparse
import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peft
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download

import gemma_jax as gj
from gemma_jax.checkpoints.resolve import open_checkpoint
from tests import gemma4_text, producers, real, tiny

Ask = Callable[..., dict[str, Any]]

HARD_STRINGS = (
    "Hello, world",
    " a leading space, and two trailing  ",
    "a  b   c" + " " * 20 + "d" + " " * 40 + "e",
    "tabs\t\tand\n\n\nlines\r\n",
    "def f(x):\n    if x:\n        return '<b>bold</b> <table><td>'\n",
    "It's 1234567 or 3.14159; I'LL SAY they've 1,000",
    "naïve café e\u0301 ﬁ Ａ \u00a0\u200b",
    "日本語のテキスト 한국어 العربية हिन्दी",
    "🦩👩‍👩‍👧 \U00030000",
    "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n",
    "<|im_start|>user\nHi<|im_end|>\n",
    '<|turn>model\n<|channel>thought\nabc\n\n<channel|><|tool_call>call:f{a:<|"|> b<|"|>}',
    "<unused3> <0x41> <mask><eos>x",
)
PROMPT = "The three largest cities in Europe are"
NEW_TOKENS = 24
CHECKS = ("tiny", "gemma4", "smollm", "gemma3", "tuned")


class Checker:
    def __init__(self, server: Path, converter: Path | None, folder: Path) -> None:
        self.server, self.converter, self.folder = server, converter, folder
        self.failures = 0

    def tiny(self) -> None:
        """With query scales, windows and RoPEs that llama.cpp wouldn't take by default."""
        for family in tiny.FAMILIES:
            model = tiny.reference(family, vocab_size=520)
            source = producers.saved(model, self.folder / family)
            producers.add_demo_tokenizer(source)
            wrapped = producers.adapted(model, self.folder / f"{family}-lora")
            ids = tiny.random_ids(20)
            path = self.exported(source, adapter=self.folder / f"{family}-lora")
            # Random weights choose stray bytes, and the server refuses to return invalid UTF-8.
            tokenizer = open_checkpoint(source).tokenizer
            banned = [i for i in range(520) if tokenizer.piece(i).startswith("<")]
            with self.serving(path) as ask:
                self.same_greedy(f"tiny {family} with a LoRA", ask, wrapped, ids, banned=banned)

    def gemma4(self) -> None:
        """Each architecture, and then the real vocabulary on a tiny model."""
        banned = [i for i, piece in enumerate(gemma4_text.PIECES) if piece.startswith("<")]
        banned += range(len(gemma4_text.PIECES), gemma4_text.VOCAB)
        for family in tiny.GEMMA4:
            model = gemma4_text.reference(family)
            source = gemma4_text.add_tokenizer(producers.saved(model, self.folder / family))
            round_gelu_as_llama_cpp(model)
            kinds = [{}, {"quantize": "q8_0"}] if family == "gemma4" else [{}]
            for options in kinds:
                with self.serving(self.exported(source, **options)) as ask:
                    label, ids = f"tiny {family} {options or ''}", tiny.random_ids(20)
                    self.same_greedy(label, ask, model, ids, not options, banned)
            if self.converter and family == "gemma4":
                ours, theirs = map(producers.values, (source, self.run_converter(source, "f32")))
                same = all(np.array_equal(ours[name], theirs[name]) for name in ours)
                self.report(f"tiny {family}: we read the converter's file", same)

        files = Path(snapshot_download("google/embeddinggemma-2", allow_patterns=["tokenizer*"]))
        model = tiny.reference("gemma4-dense", vocab_size=262144)
        source = producers.saved(model, self.folder / "vocabulary")
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(files / name, source)
        producers.edit_json(source / "tokenizer.json", post_processor=None)  # It appends EOS.
        library = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
        expected = [[2, *library.encode(x, add_special_tokens=False).ids] for x in HARD_STRINGS]
        self.same_vocabulary("Gemma 4", source, expected)

    def smollm(self) -> None:
        source = Path(snapshot_download(real.SMOLLM, allow_patterns=["*.json", "*.safetensors"]))
        kinds = [{"dtype": name} for name in ("float32", "float16", "bfloat16")]
        self.trained("SmolLM2", source, [*kinds, {"quantize": "q8_0"}, {"quantize": "q4_0"}])

    def gemma3(self) -> None:
        """From a folder with only a tokenizer.json, and then from a GGUF file."""
        self.trained("Gemma 3", real.gemma3_folder(), [{}, {"quantize": "q8_0"}])
        with self.serving(real.gemma3_gguf()) as ask:
            expected = [tokenized(ask, text) for text in HARD_STRINGS]
        self.same_vocabulary("Gemma 3 from GGUF", real.gemma3_gguf(), expected)

    def tuned(self) -> None:
        """The base loses its template and its stop at the end of a turn: both must come back."""
        base = shutil.copytree(producers.DEMO, self.folder / "base")
        producers.edit_json(base / "tokenizer_config.json", chat_template=...)
        for name in ("config.json", "generation_config.json"):
            producers.edit_json(base / name, eos_token_id=1)
        question, answer = {"role": "user", "content": "What are the numbers?"}, "ninety one, two"
        rows = [{"messages": [question, {"role": "assistant", "content": answer}]}] * 8
        lora = self.folder / "lora"
        gj.finetune(gj.load(base), rows, output=lora, steps=150, learning_rate=3e-3, progress=False)
        load = transformers.AutoModelForCausalLM.from_pretrained
        wrapped = peft.PeftModel.from_pretrained(load(base, attn_implementation="eager"), lora)
        paths = {name: self.exported(lora, quantize=name) for name in (None, "q8_0", "q4_0")}
        if self.converter:
            paths["through hf"] = self.converted(lora)
        for name, path in paths.items():
            with self.serving(path) as ask:
                reply = ask("/v1/chat/completions", messages=[question], max_tokens=30, top_k=1)
                if name is None:
                    ids = tokenized(ask, PROMPT)
                    self.same_greedy("fine-tune, beside peft", ask, wrapped, ids, banned=(1, 6))
            choice = reply["choices"][0]
            found = choice["message"]["content"], choice["finish_reason"]
            self.report(f"fine-tune, {name or 'float32'}: {found}", found == (answer, "stop"))

    def trained(self, name: str, source: Path, kinds: list[dict[str, str]]) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        for options in kinds:
            path = self.exported(source, **options)
            with self.serving(path) as ask:
                label = f"{name}, {next(iter(options.values()), 'float32')}"
                exact = "quantize" not in options
                self.same_greedy(label, ask, model, tokenized(ask, PROMPT), exact)
            path.unlink()
        bos = open_checkpoint(source).tokenizer.encode_prompt("")
        expected = [bos + tokenizer.encode(x, add_special_tokens=False) for x in HARD_STRINGS]
        self.same_vocabulary(name, source, expected)

    def same_vocabulary(self, name: str, source: Path, expected: list[list[int]]) -> None:
        paths = {name: self.exported(source, dtype="bfloat16")}
        if self.converter:
            paths[f"{name} through hf"] = self.converted(source)
        tokenizer = open_checkpoint(source).tokenizer
        for label, path in paths.items():
            with self.serving(path) as ask:
                found = [tokenized(ask, text) for text in HARD_STRINGS]
                eos = ask("/props")["eos_token"]
            path.unlink()
            wrong = [x for x, a, b in zip(HARD_STRINGS, found, expected, strict=True) if a != b]
            self.report(f"{label}: ids of {len(found)} strings, wrong for {wrong}", not wrong)
            self.report(f"{label}: EOS is {eos}", eos == tokenizer.special_tokens["eos_token"])

    def same_greedy(
        self,
        label: str,
        ask: Ask,
        model: Any,
        ids: list[int],
        exact: bool = True,
        banned: Sequence[int] = (),
    ) -> None:
        """Rounding may change a close choice, so a quantised file need only be mostly the same."""
        options = {"top_k": 1, "return_tokens": True, "cache_prompt": False}
        bias = [[token, False] for token in banned]
        reply = ask("/completion", prompt=ids, n_predict=NEW_TOKENS, logit_bias=bias, **options)
        if "error" in reply:
            raise SystemExit(f"{label}: {reply}")
        found = reply["tokens"]
        logits = tiny.reference_logits(model, ids + found[:-1])[len(ids) - 1 :]
        logits[:, list(banned)] = -float("inf")
        same = int((logits.argmax(-1) == found).sum())
        needed = len(found) if exact else len(found) * 2 // 3  # A stop may come first.
        self.report(f"{label}: {same} of {len(found)} greedy tokens", same >= needed)

    def exported(self, source: Path, **options: Any) -> Path:
        path = Path(tempfile.mkdtemp(dir=self.folder), "ours.gguf")
        gj.convert(source, path, progress=False, **options)
        return path

    def converted(self, source: Path) -> Path:
        """Our hf export, through llama.cpp's converter."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        gj.convert(source, folder / "hf", format="hf", dtype="bfloat16", progress=False)
        return self.run_converter(folder / "hf", "auto")

    def run_converter(self, source: Path, kind: str) -> Path:
        path = Path(tempfile.mkdtemp(dir=self.folder), "theirs.gguf")
        command = [sys.executable, self.converter, source, "--outfile", path, "--outtype", kind]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr[-2000:])
        return path

    @contextlib.contextmanager
    def serving(self, path: Path) -> Iterator[Ask]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def ask(route: str, **body: Any) -> dict[str, Any]:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request(
                    "POST" if body else "GET", route, json.dumps(body) if body else None
                )
                return json.load(connection.getresponse())

        flags = "-c 256 -np 1 -t 1 -fa off -ctk f32 -ctv f32 --no-warmup --jinja --host 127.0.0.1"
        log = self.folder / "server.log"
        with log.open("w") as output:
            command = [self.server, "-m", path, "--port", str(port), *flags.split()]
            process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            while not is_ready(ask):
                if process.poll() is not None:
                    raise SystemExit(log.read_text(errors="replace")[-2000:])
                time.sleep(0.2)
            yield ask
        finally:
            process.kill()
            process.wait()

    def report(self, finding: str, passed: bool) -> None:
        print("ok    " if passed else "FAILED", finding, flush=True)
        self.failures += not passed


def round_gelu_as_llama_cpp(model: torch.nn.Module) -> None:
    """It looks GELU up in a table of float16, which is enough to change a close choice."""
    for name, module in model.named_modules():
        if name.endswith("act_fn"):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            module.register_forward_hook(lambda _, inputs, output: output.half().float())


def is_ready(ask: Ask) -> bool:
    try:
        return ask("/health").get("status") == "ok"
    except ConnectionError:
        return False


def tokenized(ask: Ask, text: str) -> list[int]:
    return ask("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="the llama-server program")
    parser.add_argument("--converter", type=Path, help="convert_hf_to_gguf.py, to check hf exports")
    parser.add_argument("--only", choices=CHECKS, action="append")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checker = Checker(args.server, args.converter, Path(folder))
        for name in args.only or CHECKS:
            getattr(checker, name)()
    sys.exit(checker.failures > 0)


if __name__ == "__main__":
    main()
