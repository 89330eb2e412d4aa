"""Long prompts, weights and the second prompt."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import CLIPTokenizer

from bytefusion import BytefusionError
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.emphasis import weighted
from oracle import PROMPT, _stock, assert_alike, psnr, stock_images

FLOAT = {"backend": "torch", "precision": "fp32"}


def of_length(tokens, last="white"):
    return "a " * (tokens - 5) + f"large red heart on {last}"


@torch.no_grad()
def stock_embeddings(prompt, chunks):
    """diffusers' own encoding of each 75 words. With this model's words, those are its tokens."""
    words, pipe = prompt.split(), _stock(DEMO)[0]
    texts = [" ".join(words[75 * index :][:75]) for index in range(chunks)]
    states, _, pooled, _ = pipe.encode_prompt(texts, do_classifier_free_guidance=False)
    return states.flatten(0, 1)[None], pooled[:1]


@pytest.mark.parametrize(
    ("backend", "tokens", "against", "chunks"),
    [("torch", 75, 5, 1), ("torch", 76, 5, 2), ("torch", 5, 80, 2), ("openvino", 160, None, 3)],
)
def test_long_prompts_match_diffusers_given_their_chunks(demo, backend, tokens, against, chunks):
    prompt, negative = of_length(tokens), against and of_length(against, "blue")
    assert len(CLIPTokenizer.from_pretrained(DEMO / "tokenizer").tokenize(prompt)) == tokens
    pipe = demo(backend=backend, precision="fp32")
    ours = pipe(prompt, negative_prompt=negative, steps=4).images
    assert pipe.drawn.chunks == chunks
    names = ["prompt_embeds", "pooled_prompt_embeds"]
    embeds = dict(zip(names, stock_embeddings(prompt, chunks), strict=True))
    if negative:
        names = [f"negative_{name}" for name in names]
        embeds |= zip(names, stock_embeddings(negative, chunks), strict=True)
    assert_alike(ours, stock_images(None, steps=4, **embeds), 50)
    other = pipe(of_length(tokens, "black"), negative_prompt=negative, steps=4).images
    assert psnr(*ours, *other) < 45


def test_a_short_prompt_is_unaffected_by_a_long_one_beside_it(demo):
    result = demo(**FLOAT)([of_length(160), PROMPT], steps=4)
    assert_alike(result.images[1:], stock_images(steps=4, seed=1), 50)


@pytest.mark.parametrize(
    "case",
    [
        {"prompt_2": "a blue star on black"},
        {"negative_prompt": "a star", "negative_prompt_2": "a red heart"},
        {"guidance_rescale": 0.7, "guidance_scale": 7},
    ],
    ids=str,
)
def test_options_of_the_text_match_diffusers(demo, case):
    theirs = stock_images(steps=4, **case)
    assert_alike(demo(**FLOAT)(PROMPT, steps=4, **case).images, theirs, 50)
    without = {name: value for name, value in case.items() if name.endswith(("_scale", "prompt"))}
    assert psnr(*theirs, *stock_images(steps=4, **without)) < 45


def test_a_weight_moves_its_tokens_away_from_an_empty_prompts(demo):
    (states, pooled), (empty, _) = stock_embeddings(PROMPT, 1), stock_embeddings("", 1)
    states[:, 3:5] = empty[:, 3:5] + 0.2 * (states - empty)[:, 3:5]
    theirs = stock_images(None, steps=4, prompt_embeds=states, pooled_prompt_embeds=pooled)
    pipe = demo(**FLOAT)
    assert_alike(pipe("a large (red heart:0.2) on white", steps=4).images, theirs, 50)
    assert psnr(*theirs, *stock_images(steps=4)) < 45
    assert pipe("a large (red:1.0) heart on white", steps=4).images[0].tobytes() == (
        pipe(PROMPT, steps=4).images[0].tobytes()
    )


@pytest.mark.parametrize(
    ("prompt", "text", "weights"),
    [
        ("(a(b:2):.5)c", "abc", [0.5, 1, 1]),
        ("(a (b): -1 )", "a (b)", [-1] * 5),
        (r"(\(a\):1.5)", "(a)", [1.5] * 3),
        ("(v2:1.5)", "v2", [1.5] * 2),
        ("(score_9:2)", "score_9", [2] * 7),
        ("(ar16:9)", "(ar16:9)", [1] * 8),
        ("(at 4:3)", "(at 4:3)", [1] * 8),
        (r"\(a:2\)", "(a:2)", [1] * 5),
        *((plain, plain, [1] * len(plain)) for plain in ("(16:9)", "a:2) (b", "((a))", ":)")),
    ],
)
def test_only_a_bracket_that_ends_in_a_number_is_a_weight(prompt, text, weights):
    assert weighted(prompt) == (text, weights)


@given(st.text("a()\\:1. ", max_size=16))
def test_no_word_is_lost_to_brackets(prompt):
    try:
        text, weights = weighted(prompt)
    except BytefusionError as error:
        assert "weights run from" in str(error)
    else:
        assert (text.count("a"), len(weights)) == (prompt.count("a"), len(text))


@pytest.mark.parametrize(
    ("prompt", "words"),
    [(of_length(1201), "1,201 tokens long"), ("(" * 10**7, "characters"), ("(a:12)", "of 12")],
    ids=["tokens", "characters", "weight"],
)
def test_a_prompt_past_a_limit_is_refused(demo, prompt, words):
    with pytest.raises(BytefusionError, match=words):
        demo(**FLOAT)(prompt)
