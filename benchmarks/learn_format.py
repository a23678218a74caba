"""Teach real weights to turn a sentence into JSON, and count exact matches on held-out sentences.

The sentences are generated. Held-out ones share no name and no city with those trained on.
"""

import argparse
import json
import random
import tempfile
import time

import gemma_jax as gj

NAMES = """Ada Boris Chen Dara Elif Femi Greta Hugo Ines Jonas Kira Luca Mina Noor Omar Priya Rosa
    Sven Tara Umar Vera Wanda Yuki Zane Alice Bruno Clara David Emma Felix"""
CITIES = """Lisbon Oslo Cairo Lima Seoul Dublin Quito Hanoi Turin Accra Perth Riga Porto Osaka Bern
    Delhi Tunis Dakar Miami Kyiv Lagos Milan Paris Sofia Tokyo Vienna Warsaw Zurich Boston Madrid"""
SENTENCES = (
    "{name} is {age} and lives in {city}.",
    "At {age}, {name} still calls {city} home.",
    "In {city} I met {name}, aged {age}.",
)


def rows(count: int, part: slice) -> list[dict[str, str]]:
    rng, made = random.Random(0), []
    for _ in range(count):
        name, city = (rng.choice(words.split()[part]) for words in (NAMES, CITIES))
        person = {"name": name, "age": rng.randint(18, 90), "city": city}
        sentence = rng.choice(SENTENCES).format(**person)
        prompt = f"{sentence}\nAs JSON with name, age and city:\n"
        made.append({"prompt": prompt, "completion": json.dumps(person)})
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="default: the Gemma 3 270M that the tests use")
    parser.add_argument("--quantize")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if args.model is None:
        from tests.real import gemma3_gguf

        args.model = gemma3_gguf()
    model = gj.load(args.model, dtype="bfloat16", quantize=args.quantize)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as output:
        result = gj.finetune(
            model,
            rows(4 * args.steps, slice(20)),
            output=output,
            eval_data=rows(32, slice(20, None)),
            eval_max_new_tokens=28,
            learning_rate=1e-3,
        )
    print(*result.evaluations, sep="\n")
    print(f"{time.perf_counter() - start:.0f} s, with compiling and evaluating")


if __name__ == "__main__":
    main()
