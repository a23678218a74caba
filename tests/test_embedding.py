import dataclasses
import json
import pydoc_data.topics
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import gemma_jax as gj
from gemma_jax.engine.embedding import Packed, compiled, max_texts, packed_rows
from gemma_jax.ops import blockwise, portable
from gemma_jax.ops.attention import NO_POSITION, KeyValues, Queries
from gemma_jax.ops.target import Target
from tests import embedders, real, tiny
from tests.embedders import CONTEXT, PREFIXES, SIZE, assert_same, expected

TEXTS = ["one, two", "", "three"]
WORDS = "one, two, three, four, five, six, seven, eight, nine, ten, " * 2


@pytest.fixture(scope="module")
def model():
    return gj.load(embedders.folder())


@pytest.fixture
def changed(tmp_path):
    """A copy of the checkpoint, with other fields in one of its files."""

    def copy(name, fields):
        path = shutil.copytree(embedders.folder(), tmp_path / "changed") / name
        old = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(old | fields if isinstance(old, dict) else old + fields))
        return tmp_path / "changed"

    return copy


@pytest.mark.slow
@pytest.mark.optimized
def test_the_real_model_equals_transformers_as_loaded_by_default():
    ours = gj.load(real.EMBEDDING_GEMMA)
    theirs = transformers.AutoModel.from_pretrained(
        real.EMBEDDING_GEMMA, dtype="float32", vision_config=None, audio_config=None
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(real.EMBEDDING_GEMMA)
    long = pydoc_data.topics.topics["execmodel"][:3000]
    texts = ["Why is the sky blue?", long, "", "日本で一番高い山は", "def f(n):\n\treturn  n"]
    ids = tokenizer([f"task: search result | query: {text}" for text in texts]).input_ids
    assert len(ids[1]) > 600
    assert_same(ours.embed(texts, task="query"), expected(ids, model=theirs))
    assert ours.config.context_length == 8192


def test_texts_of_any_length_in_one_batch_equal_each_alone(model):
    lengths = [1, 2, 8, 9, 10, 17, 127, 128, 129, 300, 500, 700, 800, 900]
    texts = [tiny.random_ids(length, seed=length) for length in lengths]
    found = model.embed(texts)
    assert found.dtype == np.float32
    assert_same(found, expected(texts))


def test_one_text_gives_a_vector_and_a_list_a_matrix(model):
    assert_same(model.embed(WORDS), expected([WORDS])[0])
    assert_same(model.embed([WORDS]), expected([WORDS]))
    assert_same(model.embed(np.array([WORDS])), expected([WORDS]))
    assert model.embed([]).shape == (0, SIZE)
    assert model.embed([], dimensions=8).shape == (0, 8)


@pytest.mark.parametrize("task", PREFIXES)
def test_a_task_adds_its_prefix_and_a_shortened_vector_has_unit_length(model, task):
    assert_same(model.embed(TEXTS, task, 16), expected(TEXTS, PREFIXES[task], 16))


def test_a_control_tokens_name_stays_text(model):
    text = "<bos>one<eos>"
    assert embedders.ids_of(text).count(embedders.tokenizer().eos_token_id) == 1
    assert_same(model.embed([text]), expected([text]))


def test_a_long_text_is_refused_unless_the_caller_has_it_cut(changed):
    model = gj.load(changed("sentence_bert_config.json", {"max_seq_length": 40}))
    ids = embedders.ids_of(WORDS)
    assert len(ids) > 40
    with pytest.raises(gj.GemmaJaxError, match=r"Text 1 .* 40 tokens.*truncate=True"):
        model.embed(["one", WORDS])
    start = expected([ids[:39] + ids[-1:]])
    assert_same(model.embed([WORDS], truncate=True), start)
    assert_same(model.embed([WORDS * 100_000], truncate=True), start)
    assert_same(model.embed([ids[:40]]), expected([ids[:40]]))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("one", {"task": "search"}, "no task='search'. Its tasks are: query, document"),
        ("one", {"dimensions": SIZE + 1}, f"dimensions can be at most {SIZE}"),
        ("one", {"dimensions": 0}, "dimensions must be a whole number of at least 1"),
        ("one", {"truncate": "yes"}, "truncate must be True or False"),
        (["one", None], {}, "Text 1 must be a string"),
        ([{"role": "user", "content": "one"}], {}, "must be a string"),
        (iter(["one"]), {}, "as a list"),
        ([[3], []], {}, "Text 1 has no token"),
        ([3, 10**6], {}, "outside this model's vocabulary"),
        ([3, 4], {"task": "query"}, "no prefix"),
        ([3] * (CONTEXT + 1), {}, "limit of 1,500 tokens"),
        ("\ud800", {}, "valid Unicode"),
    ],
)
def test_bad_input_is_refused(model, texts, options, message):
    with pytest.raises(gj.GemmaJaxError, match=message):
        model.embed(texts, **options)


def test_damaged_weights_give_an_error_and_no_vector(model):
    params = dataclasses.replace(model.params, final_norm=model.params.final_norm * np.nan)
    with pytest.raises(gj.GemmaJaxError, match="not finite"):
        model.replace(params=params).embed(WORDS)


@pytest.mark.parametrize("format", ["orbax", "hf"])
@pytest.mark.parametrize("way", ["save", "convert"])
def test_a_copy_keeps_the_prefixes_and_the_defaults(changed, tmp_path, way, format):
    defaults = {"default_prompt_name": "document", "truncate_dim": 32}
    source, copy = changed("config_sentence_transformers.json", defaults), tmp_path / "copy"
    if way == "save":
        gj.load(source).save(copy, format)
    else:
        gj.convert(embedders.folder(), copy, format=format, progress=False)
        gj.convert(source, copy, format=format, progress=False, overwrite=True)
    again = gj.load(copy)
    assert_same(again.embed(TEXTS), expected(TEXTS, PREFIXES["document"], 32))
    assert_same(again.embed(TEXTS, "query", SIZE), expected(TEXTS, PREFIXES["query"]))
    if format == "hf":
        theirs = transformers.AutoModel.from_pretrained(copy)
        assert_same(expected([WORDS], model=theirs), expected([WORDS]))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "cls"}, "pooling_mode to 'cls'"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pooling_mode_max_tokens"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt to False"),
        ("modules.json", [{"path": "3_Dense", "type": "models.Dense"}], "Dense"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("config_sentence_transformers.json", {"default_prompt_name": "other"}, "isn't one of"),
        ("config_sentence_transformers.json", {"prompts": {"query": 3}}, "must be text"),
        (
            "config.json",
            {"model_type": "gemma3_text", "use_bidirectional_attention": True},
            "use_bidirectional_attention",
        ),
    ],
)
def test_a_setting_that_would_change_the_vectors_is_refused(changed, name, fields, message):
    with pytest.raises(gj.GemmaJaxError, match=message):
        gj.load(changed(name, fields))


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantised_weights_equal_transformers_on_the_same_values(tmp_path, mode):
    ours = gj.load(embedders.folder(), quantize=mode)
    ours.save(tmp_path / "expanded", "hf")
    theirs = expected([WORDS], model=transformers.AutoModel.from_pretrained(tmp_path / "expanded"))
    assert np.abs(theirs - expected([WORDS])).max() > 1e-3
    assert_same(ours.embed([WORDS]), theirs)


def test_a_mesh_gives_the_same_vectors():
    ours = gj.load(embedders.folder(), mesh="data=2,model=2")
    texts = [tiny.random_ids(length, seed=length) for length in (1000, 990, 900, 5)]
    assert_same(ours.embed(texts), expected(texts))


@pytest.mark.parametrize("platform", ["cpu", "other"])
def test_the_longest_row_never_holds_a_whole_matrix_of_scores(model, platform):
    row = np.zeros((1, 8192), np.int32)
    program = compiled(model.config, Target(platform)).jitted
    memory = program.lower(model.params, Packed(row, row, row)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 8192**2  # One head's, of four.


def harness(model, _):
    from gemma_jax.harness import HarnessModel

    HarnessModel(model)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, _: model.generate("one"),
        lambda model, _: model.stream("one"),
        lambda model, _: model.chat(),
        lambda model, _: model.score("one", " two"),
        lambda model, _: model.perplexity("one, two"),
        lambda model, _: gj.Engine(model),
        lambda model, _: gj.load("demo").generate("one", draft=model),
        lambda model, _: gj.init_cache(model.config, 1, 8),
        lambda model, _: gj.verify(model),
        lambda model, _: gj.load(embedders.folder(), cache_dtype="int8"),
        lambda model, path: gj.finetune(model, ["one"], output=path / "out"),
        lambda model, path: model.save(path / "out.gguf"),
        harness,
    ],
)
def test_what_needs_a_generator_says_so(model, tmp_path, use):
    with pytest.raises(gj.GemmaJaxError, match="this is an embedding model"):
        use(model, tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_generator_and_an_edited_model_refuse_to_embed(model):
    with pytest.raises(gj.GemmaJaxError, match="demo generates text"):
        gj.load("demo").embed("one")
    with pytest.raises(gj.GemmaJaxError, match="doesn't apply edits"):
        model.with_edits({"embedding": lambda x, _: x}).embed("one")


@pytest.mark.parametrize("window", [3, None])
def test_banded_attention_equals_the_whole_matrix_wherever_the_padding_is(window):
    random = np.random.default_rng(0)
    real = random.random((2, 21)) < 0.7
    positions = jnp.where(real, real.cumsum(1) - 1, NO_POSITION)
    vectors = random.normal(size=(2, 21, 4, 8)).astype(np.float32)
    queries = Queries(vectors, positions, window, None, jnp.dtype("float32"), bidirectional=True)
    own = KeyValues(*random.normal(size=(2, 2, 2, 21, 8)).astype(np.float32), positions)
    ours = jax.jit(blockwise.attend_banded, static_argnums=(2, 3))(queries, own, jnp.float32, 4)
    whole = jax.jit(portable.attend, static_argnums=2)(queries, own, jnp.float32)
    assert_same(np.asarray(ours)[real], np.asarray(whole)[real])


@given(st.lists(st.integers(1, 40) | st.integers(1, 9000), max_size=200))
def test_packing_places_each_text_once_in_a_row_that_holds_it(counts):
    rows = list(packed_rows(counts))
    assert sorted(text for row in rows for text in row.texts) == list(range(len(counts)))
    for row in rows:
        assert sum(counts[text] for text in row.texts) <= row.length
        assert 0 < len(row.texts) <= max_texts(row.length)


@pytest.mark.parametrize("counts", [[20] * 999, [600] * 99, list(range(3, 700))])
def test_a_large_job_has_little_padding_in_few_shapes(counts):
    lengths = [row.length for row in packed_rows(counts)]
    assert sum(counts) / sum(lengths) > 0.85
    assert len(set(lengths)) <= 2
