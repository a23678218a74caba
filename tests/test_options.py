import dataclasses
from fractions import Fraction

import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax.api.fingerprint import recorded
from gemma_jax.api.options import GenerationOptions
from gemma_jax.batch.prompts import Prompter
from gemma_jax.config import Rope
from gemma_jax.train.options import TrainingOptions

NUMBERS = [
    (table, name)
    for table in (GenerationOptions, TrainingOptions)
    for name, spec in table.specs().items()
    if spec.kind in (int, float)
]


def test_numpy_values_become_plain_ones():
    given = {"max_new_tokens": np.uint8(5), "top_p": np.float16(0.5), "ignore_eos": np.True_}
    options = GenerationOptions.of(given | {"stop": np.str_("x")})
    values = [options.max_new_tokens, options.top_p, options.ignore_eos, *options.stop]
    assert values == [5, 0.5, True, "x"]
    assert list(map(type, values)) == [int, float, bool, str]


@pytest.mark.parametrize(("table", "name"), NUMBERS)
def test_a_number_that_makes_no_sense_is_refused_by_name(table, name):
    huge = [10**400, -(10**5000), Fraction(10**400, 3), float("inf")]
    too_low = min(-8, table.specs()[name].low - 1)
    for value in [*huge, float("nan"), too_low, "1", True, np.ones(2)]:
        with pytest.raises(gj.GemmaJaxError, match=f"^{name} "):
            table.of({name: value})


def test_epochs_give_at_least_one_step_and_no_more_than_can_be_counted():
    assert TrainingOptions(epochs=5e-324).step_count(1) == 1
    assert TrainingOptions(epochs=2.5).step_count(10) == 7
    with pytest.raises(gj.GemmaJaxError, match="is the limit"):
        TrainingOptions(epochs=1e9).step_count(1000)


@pytest.mark.parametrize(
    ("table", "name", "hint"),
    [
        (GenerationOptions, "do_sample", "pass a temperature"),
        (GenerationOptions, "max_length", "Pass max_new_tokens"),
        (GenerationOptions, "num_return_sequences", r"mean num_return\?"),
        (GenerationOptions, "eos_token_id", "Pass stop"),
        (GenerationOptions, "temprature", r"mean temperature\?"),
        (GenerationOptions, "xyz", "There are: max_new_tokens, .*temperature"),
        (TrainingOptions, "num_train_epochs", r"mean epochs\?"),
    ],
)
def test_an_unknown_name_gets_our_way_of_saying_it(table, name, hint):
    with pytest.raises(gj.GemmaJaxError, match=f"no option {name}.*{hint}"):
        table.of({name: 1})


@pytest.mark.parametrize("table", [GenerationOptions, TrainingOptions])
def test_hints_lead_from_names_that_we_lack_to_names_that_we_have(table):
    assert not (table.RENAMED.keys() | table.ADVICE.keys()) & table.specs().keys()
    assert set(table.RENAMED.values()) <= table.specs().keys()


def in_a_later_release(settings, **values):
    """The same settings, in a class that has gained a field."""
    cls = type(settings)
    later = dataclasses.make_dataclass(cls.__name__, [("added", int, 0)], bases=(cls,), frozen=True)
    later.specs = lambda self: cls.specs()
    given = (field.name for field in dataclasses.fields(settings) if field.init)
    fields = {name: getattr(settings, name) for name in given}
    return later(**fields | values)


@pytest.mark.parametrize(
    "settings",
    [GenerationOptions(), TrainingOptions(), Prompter(), gj.ModelConfig.preset("gemma3-1b")],
    ids=lambda settings: type(settings).__name__,
)
def test_a_new_field_is_recorded_only_where_it_differs_from_its_default(settings):
    assert recorded(in_a_later_release(settings)) == recorded(settings)
    assert recorded(in_a_later_release(settings, added=1)) == recorded(settings) | {"added": 1}


def test_a_new_field_of_rope_leaves_a_configs_record_as_it_was():
    config = dataclasses.replace(gj.ModelConfig.preset("gemma2-2b"), local_rope=Rope())
    later = dataclasses.replace(config, local_rope=in_a_later_release(Rope()))
    assert recorded(later) == recorded(config)
