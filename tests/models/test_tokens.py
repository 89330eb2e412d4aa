from functools import cache

from hypothesis import example, given
from hypothesis import strategies as st
from transformers import CLIPTokenizer

from bytefusion.models.checkpoint import DEMO
from bytefusion.models.emphasis import weighted
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.tokens import Tokenizers
from bytefusion.notices import collected
from bytefusion.reports import png
from bytefusion.store import Store


@cache
def tokenizers():
    stock = [CLIPTokenizer.from_pretrained(DEMO / name) for name in ("tokenizer", "tokenizer_2")]
    return Tokenizers(open_checkpoint("demo"), Store()), stock


@given(st.text(max_size=12))
@example("A RED!  star <|endoftext|> it's")
def test_the_cached_tokenizers_equal_transformers(prompt):
    ours, stock = tokenizers()
    expected = [each(prompt, padding="max_length", max_length=77).input_ids for each in stock]
    assert [list(*tokens.ids) for tokens in ours(prompt).values()] == expected


def test_deeply_nested_weights_are_parsed_in_linear_time():
    # Quadratic parsing would make 2e10 multiplications here, and never finish within the suite.
    depth = 100_000
    prompt = "(" * depth + "a" + ":1.)" * (depth - 1) + ":2)"
    assert weighted(prompt) == ("a", [2])


def test_an_integer_after_a_long_number_gets_a_warning():
    with collected() as warnings:
        tokenizers()[0].warn_of_unknown_words(["(room 101:2) (16:9) (score_9:2)"])
    assert [warning for warning in warnings if "plain text" in warning] == [
        "'101:2)' is read as plain text, like (16:9). For a weight, write '101:2.0)'."
    ]


@given(st.sampled_from(["Negative prompt:", "Steps:"]), st.text("ab ,:", max_size=6))
def test_the_prompt_in_a_png_has_the_same_tokens(label, text):
    prompt = label + text + label
    stored_prompt = png.parameters(prompt, None, {}).split("\n")[0]
    assert label not in stored_prompt
    assert tokenizers()[0](stored_prompt) == tokenizers()[0](prompt)
