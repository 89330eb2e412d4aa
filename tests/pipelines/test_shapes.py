"""Static and dynamic engines, and which one a request gets."""

import logging

import pytest

from bytefusion import BytefusionError, Pipeline
from bytefusion.models.components import Shapes
from bytefusion.models.opening import open_checkpoint
from bytefusion.pipelines.spans import Span
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from oracle import PROMPT, assert_alike, stock_images


@pytest.fixture
def stages(tmp_path, monkeypatch):
    """A fresh run's. PyTorch's engines are empty, so choosing among them takes no time."""
    monkeypatch.setattr("bytefusion.engines.pytorch.PyTorch.shape_independent", False)
    options = {"backend": "torch", "device": "cpu", "engine_dir": tmp_path}
    return lambda **own: Stages("demo", BuildSettings(**options | own))


def spans_of(stages, **sizes):
    return stages.spans(*stages.checkpoint.image_range(**sizes))


def test_a_dynamic_engine_draws_odd_sizes_with_no_build(tmp_path):
    options = {"backend": "openvino", "precision": "fp32", "engine_dir": tmp_path}
    Pipeline.load("demo", **options).build(height="120-144", width=[128, 144], batch_size="1-2")
    pipe = Pipeline.load("demo", **options)
    for size in ({}, {"height": 136, "batch_size": 2}, {"height": 120, "width": 144}):
        result = pipe(PROMPT, steps=5, **size)
        assert_alike(result.images, stock_images(steps=5, **size), 50)
        assert not {"calibrate", "export", "build"} & result.latency.setup_ms.keys()


def test_torch_generates_a_new_size_without_building_or_loading(tmp_path):
    options = {"backend": "torch", "device": "cpu", "precision": "int8", "engine_dir": tmp_path}
    pipe = Pipeline.load("demo", **options)
    pipe(PROMPT, steps=1)
    size = {"height": 120, "width": 144, "batch_size": 2}
    result = pipe(PROMPT, steps=2, **size)
    assert not result.latency.setup_ms
    restarted = Pipeline.load("demo", **options)(PROMPT, steps=2, **size)
    assert "build" not in restarted.latency.setup_ms
    assert_alike(result.images, restarted.images, 100)


def test_the_narrowest_engine_wins_and_a_static_one_most_of_all(stages):
    pipe, shapes = Pipeline(stages()), Shapes(2, 16, 16)
    for height in ("64-512", "120-136", 128):
        made = pipe.build(height=height)["unet"]
        assert pipe.stages.engine("unet", shapes) == stages().engine("unet", shapes) == made
    assert stages().span("unet", Shapes(2, 17, 16)).high.height == 17
    assert stages().span("unet", Shapes(2, 18, 16)).high.height == 64


def test_a_request_outside_the_range_says_so_and_gets_its_own_engine(stages, caplog):
    caplog.set_level(logging.INFO)
    wide = Pipeline(stages()).build(height="512-1024", width="512-1024")["unet"]
    for shapes in (Shapes(2, 192, 192), Shapes(2, 63, 64), Shapes(4, 64, 64), Shapes(1, 64, 64)):
        made = stages().engine("unet", shapes)
        assert (made != wide, made.details["span"]) == (True, None)
    assert (
        "UNet needs width 1536, height 1536, batch 2, and its dynamic engines cover only "
        "width 512-1024, height 512-1024, batch 2."
    ) in caplog.text


def test_an_engine_of_another_build_is_never_chosen(stages, monkeypatch):
    shapes, made = Shapes(2, 16, 16), Pipeline(stages()).build(height="64-512")["unet"]
    assert stages().span("unet", shapes).dynamic
    with monkeypatch.context() as upgrade:
        upgrade.setattr("torch.__version__", "9.0.0")
        assert not stages().span("unet", shapes).dynamic
    manifest = made.folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"height": 64', '"height": 99'))
    assert not stages().span("unet", shapes).dynamic


def test_the_default_build_covers_one_shape_and_decodes_one_image(stages):
    spans = spans_of(stages(), height=640, width=1536, batch_size=4)
    assert spans["unet"] == Span.only(Shapes(8, 80, 192))
    assert spans["vae_decoder"] == Span.only(Shapes(1, 80, 192))


def test_tensorrt_builds_a_wide_image_and_a_range(stages):
    pytest.importorskip("tensorrt_rtx")
    settings = stages().settings
    options = {"backend": "tensorrt-rtx", "target": "sm89", "engine_dir": settings.engine_dir}
    first, later = (Stages("demo", BuildSettings(**options), running=False) for _ in range(2))
    spans = spans_of(first, height="120-640", width="128-1536", batch_size="1-2")
    for name in ("unet", "vae_decoder"):
        wide = later.shapes(name, later.checkpoint.image_settings(height=640, width=1536))
        assert first.engine(name, spans[name]) == later.engine(name, wide)


@pytest.mark.parametrize("sizes", ["128-1024", "264-1024", "512"])
def test_the_decoders_range_covers_whole_images_and_tiles(stages, sizes):
    tiling = stages(vae_tile=256)
    low, usual, high = tiling.checkpoint.image_range(height=sizes, width=sizes)
    span, sides = (
        tiling.spans(low, usual, high)["vae_decoder"],
        range(low.height, high.height + 1, 56),
    )
    images = (tiling.checkpoint.image_settings(height=h, width=w) for h in sides for w in sides)
    assert all(span.covers(tiling.shapes("vae_decoder", image)) for image in images)
    assert span.dynamic == (low.height < 256)


@pytest.mark.parametrize(
    ("precision", "sizes", "static", "reason"),
    [
        ("int8", "128-512", 512, "1024 tokens is past"),
        ("fp8", "128-512", 128, "does not fuse below 32 tokens, and this has 16"),
    ],
)
def test_attention_must_fuse_at_both_ends_of_the_range(stages, precision, sizes, static, reason):
    built = stages(backend="onnxruntime", precision=precision, quant_level=4)
    span, usual = spans_of(built, height=sizes, width=sizes)["unet"], Shapes(2, 32, 32)
    recipe, strictest = built.recipe("unet", span), Shapes(2, static // 8, static // 8)
    assert any(reason in why for why in recipe.float_layers.values())
    assert recipe.digest() == built.recipe("unet", strictest).digest()
    assert len(recipe.attentions) < len(built.recipe("unet", usual).attentions)
    built.engine("unet", span)
    assert built.recipe("unet", usual).digest() == recipe.digest()  # what its engine has


@pytest.mark.parametrize(
    ("height", "expected"),
    [
        (None, [128, 128, 128]),
        (" 64 - 256", [64, 128, 256]),
        ("512,64,160", [64, 160, 512]),
        ("256-512,1024", [256, 256, 1024]),
        ((96, 512), [96, 96, 512]),
        (range(64, 257, 64), [64, 128, 256]),
    ],
    ids=str,
)
def test_lists_and_ranges(height, expected):
    assert [
        image.height for image in open_checkpoint("demo").image_range(height=height)
    ] == expected


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"height": "1024-512"}, "runs backwards. Write 512-1024"),
        ({"height": "512,700,1024"}, "--height 700 is not a multiple of 8"),
        ({"width": "512..1024"}, "--width takes a number, a range such as"),
        ({"width": "512,"}, "takes a number"),
        ({"width": []}, "takes a number"),
        ({"width": 512.5}, "takes a number"),
        ({"batch_size": "0-4"}, "--batch-size must be a whole number from 1 to 16"),
        ({"height": "512-4096", "width": "512-4096"}, "4096x4096 is past the limit"),
    ],
    ids=str,
)
def test_wrong_ranges_name_the_cause(stages, sizes, message):
    with pytest.raises(BytefusionError, match=message):
        Pipeline(stages()).build(**sizes)
