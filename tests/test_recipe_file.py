import pytest

from bytefusion import BytefusionError, Pipeline
from bytefusion.precision import Precision
from bytefusion.recipe_file import read_recipe
from bytefusion.settings import BuildSettings

# Spelled out, as recipes that users keep must open in every later release.
FORMAT_1 = """\
format = 1
precision = "int8"
level = 3
keep_sensitive = false

[layers]
"mid_block" = "float"
"*.conv2" = "quantized"
"""


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "r.toml").write_bytes(text.encode())
        return tmp_path / "r.toml"

    return write


@pytest.mark.parametrize(
    "text",
    [
        FORMAT_1,
        "\ufeff" + FORMAT_1.replace("\n", "\r\n\r\n"),
        FORMAT_1.upper().replace("FALSE", "false").replace("KEEP_", "keep-"),
    ],
    ids=["clean", "Windows", "capitals"],
)
def test_format_1_opens_whole(written, text):
    recipe = read_recipe(written(text))
    assert (recipe.precision, recipe.level, recipe.keep_sensitive) == (Precision.INT8, 3, False)
    names = ["mid_block.0.conv1", "mid_block.0.conv2", "up.0.conv1"]
    assert recipe.overrides(names) == {"mid_block.0.conv1": False, "mid_block.0.conv2": True}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        pytest.param("level = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="arrays"),
        pytest.param("level = " + "{a = " * 5000, "nested too deeply", id="tables"),
        pytest.param("level = " + "9" * 5000, "not valid TOML", id="digits"),
        ("format = 2", "reads format = 1"),
        ("levle = 3", "unknown key 'levle'"),
        ("level = 3\nLevel = 2", "given twice"),
        ("level = 3.5", "level is one of"),
        ("level = true", "level is one of"),
        ("precision = int8", "double quotes"),
        ('precision = "int4"', "precision is one of .*int8, fp8"),
        ('precision = "fp16"\nlevel = 3', "fp16 quantizes nothing, so it takes no level"),
        ('keep_sensitive = "no"', "true or false"),
        ('layers = ["a"]', "is a table"),
        ("[layers]\nlevel = 3", "belongs above"),
        ('[layers]\nmid_block.resnets = "float"', "needs double quotes"),
        ('[layers]\n"a" = "fp16"', '"float" or "quantized"'),
    ],
)
def test_a_wrong_file_names_the_cause(written, text, cause):
    with pytest.raises(BytefusionError, match=cause):
        read_recipe(written(text))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"precision": "fp8"}, "is for int8, not fp8"), ({"quant_level": 2}, "has level 3")],
)
def test_options_may_not_contradict_the_file(written, options, cause):
    with pytest.raises(BytefusionError, match=cause):
        BuildSettings(recipe=written(FORMAT_1), **options)


@pytest.mark.parametrize("pattern", ["mid_blok.*", "conv_in"])
def test_a_pattern_that_matches_nothing_is_refused_before_calibrating(written, tmp_path, pattern):
    path = written(f'[layers]\n"{pattern}" = "float"')
    with pytest.raises(BytefusionError, match="matches no layer"):
        Pipeline.load("demo", precision="int8", recipe=path, cache_dir=tmp_path / "c")
    assert not list(tmp_path.glob("c/statistics/*"))
