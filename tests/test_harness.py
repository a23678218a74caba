"""Through the real harness, on local tasks, against its own `hf` model."""

import datasets
import lm_eval
import pytest
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

import gemma_jax as gj
from gemma_jax.harness import HarnessModel, load_arguments

DEMO = f"{gj.__path__[0]}/demo"
MAX_LENGTH = 48  # Past the window, and short enough that the last question is cut.
QUESTIONS = [
    {"question": "one, two, three,", "choices": ["four", "five, nine"], "answer": 0},
    {"question": "Count to four.", "choices": ["篇", "one, two"], "answer": 1},
    {"question": "", "choices": ["one", "six"], "answer": 0},
    {"question": "ten, eleven, " * 30 + "twelve,", "choices": ["ten", "thirteen"], "answer": 1},
]


def task(name, output_type, metric, **fields):
    def load(**_):
        return {"test": datasets.Dataset.from_list(QUESTIONS)}

    return {
        "task": name,
        "custom_dataset": load,
        "test_split": "test",
        "output_type": output_type,
        "doc_to_text": "question",
        "metric_list": [{"metric": metric}],
        **fields,
    }


def choice():
    return task("choice", "multiple_choice", "acc", doc_to_choice="choices", doc_to_target="answer")


def rolling():
    target = "{{question}} one"
    return task("rolling", "loglikelihood_rolling", "byte_perplexity", doc_to_target=target)


def writing(**options):
    options = {"until": ["six", "teen"], "max_gen_toks": 12, "do_sample": False, **options}
    target = "{{choices[answer]}}"
    return task(
        "writing", "generate_until", "exact_match", doc_to_target=target, generation_kwargs=options
    )


def responses(model, arguments, tasks, **options):
    results = lm_eval.simple_evaluate(
        model,
        arguments,
        tasks=[make() for make in tasks],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
        **options,
    )
    return {
        name: [response for sample in samples for response in sample["filtered_resps"]]
        for name, samples in results["samples"].items()
    }


@pytest.mark.filterwarnings("ignore:Prompts were cut")
@pytest.mark.parametrize("chat", [False, True])
def test_every_kind_of_request_equals_the_hf_model(chat):
    arguments = {"pretrained": DEMO, "dtype": "float32", "max_length": MAX_LENGTH}
    options = {"tasks": [choice, rolling, writing], "device": "cpu", "apply_chat_template": chat}
    theirs = responses("hf", arguments | {"attn_implementation": "eager"}, **options)
    ours = responses("gemma-jax", arguments, **options)
    assert ours["writing"] == theirs["writing"]
    assert ours["writing"][chat] == (" four, five, ", "one, two, three, four.")[chat]
    # With its defaults, the hf model predicts a second BOS after the first.
    one_bos = arguments | {"attn_implementation": "eager", "add_bos_token": False}
    expected = responses("hf", one_bos, **options | {"tasks": [rolling]})["rolling"]
    assert ours["rolling"] == pytest.approx(expected, rel=1e-4)
    for mine, expected in zip(ours["choice"], theirs["choice"], strict=True):
        assert mine == (pytest.approx(expected[0], rel=1e-4, abs=1e-4), expected[1])


def test_beams_are_cut_at_the_tasks_stop_strings_as_by_the_hf_model():
    arguments = {"pretrained": DEMO, "dtype": "float32"}
    options = {"tasks": [lambda: writing(num_beams=2)], "device": "cpu"}
    theirs = responses("hf", arguments | {"attn_implementation": "eager"}, **options)
    assert responses("gemma-jax", arguments, **options) == theirs
    assert theirs["writing"][0] == " four, five, "


def test_an_option_that_cannot_be_honoured_is_refused():
    model = gj.load("demo")
    with pytest.raises(gj.GemmaJaxError, match="no option typical_p"):
        responses(HarnessModel(model), None, [lambda: writing(typical_p=0.5)])
    with pytest.raises(gj.GemmaJaxError, match="JAX chooses the device"):
        HarnessModel(model, device="mps")
    with pytest.raises(gj.GemmaJaxError, match="quantize can't apply"):
        HarnessModel(model, quantize="int8")


@pytest.mark.parametrize("add_bos", [True, False])
def test_the_usual_arguments_tokenise_as_the_hf_model_does(add_bos):
    arguments = f"pretrained={DEMO},add_bos_token={add_bos},revision=main"
    arguments += "" if add_bos else ",prefix_token_id=1"
    arguments += ",trust_remote_code=False,dtype=float,attn_implementation=eager"
    theirs = get_model("hf").create_from_arg_string(arguments, {"device": "cpu"})
    with pytest.warns(UserWarning, match="JAX has no GPU"):
        ours = HarnessModel.create_from_arg_string(arguments, {"device": "cuda"})
    assert ours.prefix_token_id == theirs.prefix_token_id
    for text in ("one, two", "<bos>one"):
        assert ours.tok_encode(text) == theirs.tok_encode(text)


def test_the_hf_models_arguments_become_those_of_load_or_are_refused():
    given = {"peft": "lora", "subfolder": "a", "gguf_file": "m.gguf", "parallelize": True}
    given |= {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "trust_remote_code": True}
    expected = {"adapter": "lora", "mesh": "auto", "requantize_base": "nf4"}
    assert load_arguments("owner/name", given) == ("owner/name/a/m.gguf", expected)
    for name, named in [("load_in_8bit", "quantize=int8"), ("delta", "delta.*takes adapter")]:
        with pytest.raises(gj.GemmaJaxError, match=named):
            HarnessModel("demo", **{name: True})
