import dataclasses

import numpy as np
import pytest
import torch

from tests import tiny

PROMPTS = [tiny.random_ids(5, 1), tiny.random_ids(19, 2)]
MANY_ENDS = tuple(range(40, 52))


def reference_beams(theirs, ids, ends, **options):
    out = theirs.generate(
        torch.tensor([ids]),
        num_return_sequences=options["num_beams"],
        eos_token_id=list(ends) or None,
        use_cache=False,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    lengths = (out.beam_indices >= 0).sum(1)
    rows = [row[len(ids) :][:n].tolist() for row, n in zip(out.sequences, lengths, strict=True)]
    return rows, out.sequences_scores.numpy(), out.beam_indices


@pytest.mark.parametrize(
    ("ends", "options"),
    [
        ((), {}),
        (MANY_ENDS, {}),
        (MANY_ENDS, {"length_penalty": 2.0}),
        (MANY_ENDS, {"length_penalty": 0.0}),
        (MANY_ENDS, {"length_penalty": -0.5}),
        (MANY_ENDS, {"repetition_penalty": 1.5}),
    ],
    ids=str,
)
def test_batched_beams_past_the_window_equal_uncached_beam_search(ends, options):
    theirs, ours = tiny.pair("gemma2")
    options = {"num_beams": 3, "max_new_tokens": 36, **options}
    found = dataclasses.replace(ours, stop_ids=ends).generate(PROMPTS, num_return=3, **options)
    for ids, beams in zip(PROMPTS, found, strict=True):
        tokens, scores, parents = reference_beams(theirs, ids, ends, **options)
        assert [beam.tokens for beam in beams] == tokens
        np.testing.assert_allclose([beam.score for beam in beams], scores, rtol=1e-3)
        if not ends:
            assert len(parents[0].unique()) > 1, "The beams never swapped parents."
        assert [beam.finish_reason == "stop" for beam in beams] == [t[-1] in ends for t in tokens]
    if ends and "length_penalty" not in options:
        assert any(len(beam.tokens) < 36 for beams in found for beam in beams), "None ended early."


def test_a_beams_logprobs_follow_it_through_changes_of_parent():
    theirs, ours = tiny.pair("gemma2")
    ids = PROMPTS[0]
    beams, _ = ours.generate(PROMPTS, num_beams=3, num_return=3, max_new_tokens=20, ignore_eos=True)
    for beam in beams:
        expected = torch.tensor(tiny.reference_logits(theirs, ids + beam.tokens)).log_softmax(-1)
        np.testing.assert_allclose(beam.logprobs, expected[range(4, 24), beam.tokens], atol=2e-3)


def test_beams_find_a_likelier_sequence_than_greedy_and_one_beam_is_greedy():
    theirs, ours = tiny.pair("gemma2")
    options = {"max_new_tokens": 8, "ignore_eos": True}
    one, four = (ours.generate(PROMPTS[0], num_beams=count, **options) for count in (1, 4))
    assert one.tokens == tiny.reference_greedy(theirs, PROMPTS[0], 8)
    assert (
        four.tokens == reference_beams(theirs, PROMPTS[0], (), num_beams=4, max_new_tokens=8)[0][0]
    )
    assert sum(four.logprobs) > sum(one.logprobs) + 0.01
