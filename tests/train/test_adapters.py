"""Adapters as values: put on a loaded model, trained further and written again, against peft."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import gemma_jax as gj
from gemma_jax.checkpoints.sources import DEMO
from gemma_jax.checkpoints.tensor_names import hf_module
from gemma_jax.cli.main import main
from gemma_jax.model.params import named_tensors
from gemma_jax.ops.weights import base_of, is_weight
from tests import producers, spies, tiny
from tests.checkpoints.test_adapter import KINDS
from tests.checkpoints.test_sources import hub  # noqa: F401
from tests.producers import IDS, adapted, assert_matches, peft

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

ROWS = [{"prompt": "one", "completion": " two"}]


@pytest.fixture(scope="module")
def reference():
    return tiny.reference(vocab_size=512)


@pytest.fixture(scope="module")
def lora(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return adapted(reference, folder), folder


def in_peft(reference, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(reference), folder)


def assert_same_in_peft(first, second):
    tiny.assert_same_logits(*(tiny.reference_logits(model, IDS) for model in (first, second)))


def settings_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def shared(tuned, base):
    """The names of the tensors whose arrays are the base's own."""
    before = named_tensors(base.params)
    return {n for n, w in named_tensors(tuned.params).items() if base_of(w) is before.get(n)}


@pytest.mark.parametrize("kind", [*KINDS, "some layers"])
def test_each_kind_equals_peft_and_is_written_so_that_peft_reads_it(
    kind, reference, base, tmp_path
):
    some = {"layers_to_transform": [1], "target_modules": ["q_proj", "up_proj"]}
    settings, tied = KINDS.get(kind, (some, True))
    wrapped = adapted(reference, tmp_path / "first", **settings)
    tuned = base.with_adapter(tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    assert tuned.config.tied_head == tied
    tuned.save(tmp_path / "second", "peft")
    assert_same_in_peft(in_peft(reference, tmp_path / "second"), wrapped)
    tuned.save(tmp_path / "merged", "hf")  # Loaded, every kind has one of two compiled programs.
    assert_matches(wrapped, tmp_path / "merged")


def test_only_the_tensors_that_need_it_are_new_on_a_mesh_too(reference, base_folder, tmp_path):
    wrapped = adapted(reference, tmp_path, modules_to_save=["embed_tokens"])
    model = gj.load(base_folder, mesh="data=2,model=2")
    tuned = model.with_adapter(tmp_path)
    assert shared(tuned, model) == named_tensors(model.params).keys() - {"embedding"}
    assert tuned.params.head is model.params.embedding
    assert tuned.params.embedding.sharding == model.params.embedding.sharding
    assert_matches(wrapped, tuned)


def test_a_quantised_base_keeps_its_codes_and_equals_peft_on_its_values(
    reference, base_folder, lora
):
    model, rounded = (
        gj.load(base_folder, quantize="int4", dtype="float32"),
        copy.deepcopy(reference),
    )
    for name, weight in named_tensors(model.params).items():
        if is_weight(weight):
            module = rounded.get_submodule(hf_module(model.config, name))
            module.weight.data = torch.tensor(np.asarray(weight.dense()))
    tuned = model.with_adapter(lora[1])
    assert shared(tuned, model) == named_tensors(model.params).keys()
    assert_matches(in_peft(rounded, lora[1]), tuned)


def test_adapters_of_one_rank_share_a_compilation_whatever_their_scale(
    reference, base, lora, tmp_path
):
    other = adapted(reference, tmp_path, seed=2, lora_alpha=5, use_rslora=True)
    options = {"max_new_tokens": 4, "ignore_eos": True}
    first = base.with_adapter(lora[1]).generate(IDS[:5], **options)
    with spies.compilations() as events:
        second = base.with_adapter(tmp_path).generate(IDS[:5], **options)
    assert not events
    assert first.tokens == tiny.reference_greedy(lora[0], IDS[:5], 4)
    assert second.tokens == tiny.reference_greedy(other, IDS[:5], 4) != first.tokens


def test_new_tokens_come_with_their_tokenizer_and_stop(reference, base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO)
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.save_pretrained(tmp_path / "first")
    grown = copy.deepcopy(reference)
    grown.resize_token_embeddings(513, mean_resizing=False)
    wrapped = adapted(grown, tmp_path / "first", trainable_token_indices=[512])
    base.with_adapter(tmp_path / "first").save(tmp_path / "second", "peft")
    assert_same_in_peft(in_peft(grown, tmp_path / "second"), wrapped)
    tuned = base.with_adapter(tmp_path / "second")
    assert (tuned.encode("<done>")[-1], tuned.config.vocab_size) == (512, 513)
    assert 512 in tuned.stop_ids
    assert 512 not in base.stop_ids


def test_the_command_trains_an_adapter_further_from_pefts_loss(
    reference, base_folder, tmp_path, capsys
):
    settings = {"target_modules": ["v_proj"], "rank_pattern": {r"layers\.1\..*": 2}}
    settings |= {"use_rslora": True, "modules_to_save": ["input_layernorm"], "lora_dropout": 0.5}
    wrapped = adapted(reference, tmp_path / "first", **settings)
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[0]))
    command = ["finetune", f"--model={base_folder}", f"--adapter={tmp_path / 'first'}"]
    command += [f"--data={tmp_path / 'rows.jsonl'}", f"--output={tmp_path / 'second'}"]
    assert main([*command, "--steps=2", "--dropout=0"]) == 0
    said = capsys.readouterr().err
    assert "pre_attention_norm are kept as they are" in said
    assert "LEARNED  ' two<eos>'" in said

    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(DEMO)("one two<eos>").input_ids])
    labels = torch.where(torch.arange(4) > 1, ids, -100)
    losses = json.loads((tmp_path / "second" / "training.json").read_text())["losses"]
    assert losses[0] == pytest.approx(wrapped(ids, labels=labels).loss.item(), rel=1e-4)
    assert in_peft(reference, tmp_path / "second")(ids, labels=labels).loss < losses[1] < losses[0]
    before, after = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("first", "second")
    )
    assert {key for key in before | after if (before[key] != after[key]).any()} == {
        key for key in before if "lora" in key
    }


def test_a_chat_fine_tune_carries_the_template_that_it_learned(shallow_folder, tmp_path):
    plain = shutil.copytree(shallow_folder, tmp_path / "plain")
    producers.edit_json(plain / "tokenizer_config.json", chat_template=None)
    producers.edit_json(plain / "generation_config.json", eos_token_id=1)
    model = gj.load(plain)
    assert model.tokenizer.chat_template is None
    run = gj.finetune(model, ROWS, output=tmp_path / "peft", chat=True, modules="v_proj")
    run.model.save(tmp_path / "hf", "hf")
    messages = [{"role": "user", "content": "one"}]
    for folder in (tmp_path / "peft", tmp_path / "hf"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert text == "<bos><start_of_turn>user\none<end_of_turn>\n<start_of_turn>model\n"
        stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
        assert tokenizer.convert_tokens_to_ids("<end_of_turn>") in stops


def test_an_adapter_for_a_multimodal_hub_model_has_its_layout_name_and_revision(hub, tmp_path):  # noqa: F811
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 4}
    text_only = tiny.reference("gemma3")
    config = transformers.Gemma3Config(
        text_config=text_only.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text_only.model.state_dict())
    whole.save_pretrained(hub.root / "pictures")
    wrapped = adapted(text_only, tmp_path / "first", target_modules=["q_proj"])

    model = gj.load("hf://owner/pictures", revision="main")
    model.with_adapter(tmp_path / "first").save(tmp_path / "second", "peft")
    written = settings_of(tmp_path / "second")
    assert (written["base_model_name_or_path"], written["revision"]) == ("owner/pictures", "main")
    assert_same_in_peft(in_peft(whole, tmp_path / "second"), wrapped)


def test_only_an_adapter_is_replaced_and_only_when_told(base, base_folder, lora, tmp_path):
    tuned = base.with_adapter(lora[1])
    tuned.save(tmp_path, "peft")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(gj.GemmaJaxError, match="overwrite=True"):
        tuned.save(tmp_path, "peft")
    tuned.save(tmp_path, "peft", overwrite=True)
    names = {"adapter_config.json", "adapter_model.safetensors", "notes.txt"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert (settings_of(tmp_path)["r"], settings_of(tmp_path)["lora_alpha"]) == (4, 12)
    with pytest.raises(gj.GemmaJaxError, match="Only an adapter is ever replaced"):
        tuned.save(base_folder, "peft", overwrite=True)


def test_what_cannot_be_done_with_an_adapter_is_refused(reference, base, lora, tmp_path):
    tuned, out = base.with_adapter(lora[1]), tmp_path / "out"
    adapted(reference, tmp_path / "dora", use_dora=True, target_modules=["q_proj"])
    broken = shutil.copytree(lora[1], tmp_path / "broken")
    producers.edit_tensors(
        broken / "adapter_model.safetensors",
        lambda found: found | {max(found): found[max(found)] * float("nan")},
    )
    for attempt, message in [
        (lambda: tuned.with_adapter(lora[1]), "has an adapter already"),
        (lambda: tuned.save(out, "peft", quantize="int8"), "Leave out quantize"),
        (lambda: base.save(out, "peft"), "has no adapter"),
        (lambda: base.with_adapter(broken), "NaN"),
        (lambda: gj.load("demo").with_adapter(lora[1]), "doesn't fit"),
        (lambda: gj.finetune(base.with_adapter(tmp_path / "dora"), ROWS, output=out), "DoRA"),
    ]:
        with pytest.raises(gj.GemmaJaxError, match=message):
            attempt()
    assert not out.exists()
