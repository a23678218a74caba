import json
import re
import shutil

import jax
import pytest
import torch

import gemma_jax as gj
from gemma_jax import convert
from gemma_jax.model import decoder
from gemma_jax.verification import activations
from tests import producers, tiny
from tests.producers import edit_json, edit_tensors

LAYER = "model.layers.1."
NORMS = [f"{LAYER}{name}_layernorm.weight" for name in ("input", "post_attention")]


@pytest.fixture(scope="module")
def reference():
    """Its query matrix is square, so it can be transposed unnoticed."""
    return tiny.reference(num_attention_heads=4, vocab_size=512)


@pytest.fixture(scope="module")
def base(reference, tmp_path_factory):
    folder = producers.saved(reference, tmp_path_factory.mktemp("base"))
    producers.add_demo_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def lora(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    producers.adapted(reference, folder, target_modules=["v_proj"], layers_to_transform=[1])
    return folder


@pytest.fixture
def altered(base, tmp_path):
    def alter(change=lambda _: None):
        folder = shutil.copytree(base, tmp_path / "altered")
        edit_tensors(folder / "model.safetensors", change)
        return folder

    return alter


def problems(report):
    assert not report.sound
    return "\n".join(report.problems)


def test_a_sound_model_is_sound_and_its_large_weights_are_listed_and_kept(altered):
    folder = altered(lambda found: found[f"{LAYER}mlp.up_proj.weight"][5, 7].fill_(-9))
    report = gj.verify(folder)
    assert report.sound and len(report.generations) == 3
    figures = report.tensors["layers.1.mlp.up"]
    assert (figures["largest"], figures["outliers"]) == (9, 1)
    assert gj.load(folder).params.layers[1].mlp.up[5, 7] == -9


def test_a_weight_that_is_not_finite_is_a_problem(base, altered):
    folder = altered(lambda found: found[NORMS[0]][3].fill_(torch.nan))
    for report in (gj.verify(folder), gj.verify(base, folder)):
        assert "layers.1.pre_attention_norm" in problems(report)


def test_token_0_for_ever_is_a_problem(altered):
    folder = altered(lambda found: found["model.norm.weight"].fill_(-1))
    assert "degenerate" in problems(gj.verify(folder))


@pytest.mark.parametrize("rows", [500, 1000])
def test_a_tokenizer_that_does_not_fit_the_embedding_is_a_problem(rows, tmp_path):
    model = tiny.reference(vocab_size=rows, num_hidden_layers=1)
    producers.add_demo_tokenizer(producers.saved(model, tmp_path))
    found = problems(gj.verify(tmp_path))
    assert "512 pieces" in found and f"{rows:,} rows" in found


@pytest.mark.parametrize(
    "options",
    [{}, {"format": "hf", "dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}],
)
def test_a_right_conversion_is_sound(options, base, lora, tmp_path, recwarn):
    convert(base, tmp_path, adapter=lora, **options)
    report = gj.verify(base, tmp_path, adapter=lora)
    assert report.sound
    assert (report.comparison["kl_divergence"] > 0) == bool(options)


def test_a_loaded_model_can_stand_on_either_side(base):
    model = gj.load(base, quantize="int8")
    assert gj.verify(base, model).sound and gj.verify(model, base).sound


def transposed(found):
    return found | {(key := f"{LAYER}self_attn.q_proj.weight"): found[key].T}


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (transposed, r"layers\.1\.attention\.query differs.*transposed"),
        (
            lambda found: found | {NORMS[0]: found[NORMS[1]], NORMS[1]: found[NORMS[0]]},
            r"layers\.1\.pre_attention_norm differs.*values of layers\.1\.post_attention_norm",
        ),
        (lambda found: found[NORMS[1]].add_(1), r"1\.post_attention_norm differs.*off by one"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_planted_fault_is_named(fault, named, dtype, base, altered, tmp_path):
    convert(altered(fault), tmp_path / "out", dtype=dtype)
    report = gj.verify(base, tmp_path / "out")
    assert re.search(named, problems(report))
    assert "layers.0" not in problems(report)
    assert report.comparison["first_parting"] == "layers.1"


def test_a_dropped_adapter_is_named_even_below_the_rounding(reference, base, lora, tmp_path):
    report = gj.verify(base, base, adapter=lora)
    assert "missing from" in problems(report) and "layers.1.attention.value" in problems(report)
    assert report.comparison["first_parting"] == "layers.1"

    convert(base, tmp_path / "int4", quantize="int4")
    producers.adapted(reference, tmp_path / "faint", size=0.01, target_modules=["up_proj"])
    report = gj.verify(base, tmp_path / "int4", adapter=tmp_path / "faint")
    assert report.tensors["layers.0.mlp.up"]["difference"] < 0.2
    assert "missing from" in problems(report)


def test_a_setting_that_the_sample_does_not_reach_is_still_named(base, altered):
    folder = altered()
    edit_json(folder / "config.json", final_logit_softcapping=31.0)
    assert "logit_cap: 30.0 against 31.0" in problems(gj.verify(base, folder))


def test_kl_divergence_and_agreement_are_those_of_the_references(reference, base, lora):
    text = "one two three four five six seven eight nine ten eleven twelve"
    ids = gj.load(base).encode(text)
    wrapped = producers.peft.PeftModel.from_pretrained(
        tiny.reference(num_attention_heads=4, vocab_size=512), lora
    )
    p, q = (
        torch.tensor(tiny.reference_logits(m, ids)).log_softmax(-1) for m in (wrapped, reference)
    )
    found = gj.verify(base, base, adapter=lora, text=text).comparison
    assert found["kl_divergence"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), 1e-3)
    assert found["top1_agreement"] == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean())


def test_an_adapters_changes_and_their_rounding_are_measured(reference, base, tmp_path):
    wrapped = producers.adapted(reference, tmp_path, size=1e-3, target_modules=["up_proj"])
    layer = wrapped.base_model.model.model.layers[0].mlp.up_proj
    weight, update = layer.weight.data, layer.get_delta_weight("default").data
    error = (weight + update).bfloat16().float() - (weight + update)
    report = gj.verify(base, adapter=tmp_path, dtype="bfloat16")
    assert list(report.adapter) == ["layers.0.mlp.up", "layers.1.mlp.up"]
    expected = {"change": update.norm() / weight.norm(), "lost": error.norm() / update.norm()}
    assert report.adapter["layers.0.mlp.up"] == pytest.approx(
        {k: float(v) for k, v in expected.items()}, 1e-3
    )
    assert any("loses most" in warning for warning in report.warnings) == (expected["lost"] > 0.5)


def test_an_adapter_that_changes_nothing_is_in_the_warnings(reference, base, tmp_path):
    producers.adapted(reference, tmp_path, size=0)
    assert "changes nothing" in gj.verify(base, adapter=tmp_path).warnings[0]


def test_transformers_as_the_reference_agrees_and_would_catch_us(base, lora, tmp_path, monkeypatch):
    assert gj.verify(base, adapter=lora, reference="transformers").sound
    convert(base, tmp_path)
    report = gj.verify(tmp_path, base, reference="transformers")
    assert report.sound and max(report.comparison["activations"].values()) < 1e-4
    with pytest.raises(gj.GemmaJaxError, match="as the second model"):
        gj.verify(tmp_path, reference="transformers")

    def with_the_first_window(config, _, *rest, block=activations.jitted_block):
        return block(config, config.layers[0], *rest)

    monkeypatch.setattr(activations, "jitted_block", with_the_first_window)
    assert "first part at layers.1" in problems(gj.verify(base, reference="transformers"))


def test_a_config_serves_whichever_side_has_none(reference, base, tmp_path):
    torch.save(reference.state_dict(), tmp_path / "model.pt")
    assert gj.verify(base, tmp_path / "model.pt", config=base).sound


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"b": "demo", "dtype": "bfloat16"}, "compared as stored"),
        ({"reference": "torch"}, "reference must be"),
        ({"b": "demo", "text": "one " * 600}, "512 tokens"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, named):
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.verify("demo", **options)


def test_a_report_is_strict_json_even_for_models_of_other_shapes(base):
    report = gj.verify(base, "demo")
    assert "mlp_width" in problems(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["sound"] is False


@pytest.mark.parametrize(
    ("module", "name"), [(activations, "decoder"), (decoder, "embed"), (activations, "unembed")]
)
def test_a_fault_in_our_own_forward_pass_fails_against_transformers(
    base, monkeypatch, module, name
):
    right = getattr(module, name)

    def wrong(*args, **options):
        return jax.tree.map(lambda x: x.at[..., 0].add(50), right(*args, **options))

    monkeypatch.setattr(module, name, wrong)
    assert "first part at" in problems(gj.verify(base, reference="transformers"))
