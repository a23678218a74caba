"""Every release must open these files. Never write them again; add a folder for a new version.

gemma-jax 0.1.0 wrote `bfloat16`, `int8` and `int4` from a seeded one-layer Gemma 2; `int4` is from
shuffled, asymmetric GPTQ, so it has every kind of array. peft wrote `adapter`. logits.json has the
last position's logits by transformers and peft, on the weights that each folder stands for.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import gemma_jax as gj
from tests import tiny

FOLDER = Path(__file__).parent / "version1"


@pytest.mark.parametrize("name", ["bfloat16", "int8", "int4", "adapter"])
def test_format_version_1_opens_with_the_recorded_logits(name):
    recorded = json.loads((FOLDER / "logits.json").read_text())
    model = gj.load(FOLDER / name, dtype="float32")
    logits, _ = gj.forward(model.config, model.params, [recorded["ids"]], last_only=True)
    tiny.assert_same_logits(logits[0, 0], np.array(recorded[name]))
    assert model.stop_ids == (1,)
    assert model.tokenizer.encode("ab") == [3, 4]
    assert model.tokenizer.chat_template == "{{ messages[0].content }}"
