import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bytefusion import BytefusionError
from bytefusion.calibration.prompts import read_prompts
from bytefusion.workflows.batch.cells import settings_of
from bytefusion.workflows.batch.columns import ColumnSelector
from bytefusion.workflows.batch.rows import read_rows

CLEAN = [{"prompt": "a red, blue heart", "seed": 7, "guidance_scale": 2.5}, {"prompt": "a ring"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """By its number, each row's settings or its error."""
    folder = tmp_path_factory.mktemp("rows")

    def settings(row):
        try:
            return row.error or settings_of(row.cells, Path("/here"))
        except BytefusionError as error:
            return str(error)

    def read(name, content, **column_options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = read_rows(folder / name, ColumnSelector(**column_options))
        return {row.number: settings(row) for row in rows}

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt,seed,guidance_scale\n"a red, blue heart",7,2.5\na ring,,'),
        (
            "a.CSV",
            '\n,,\nSeed, Prompt ,Guidance Scale,\n7.0, "a red, blue heart",2.5,\n,,\n,a ring',
        ),
        ("a.csv", "PROMPT;seed;guidance-scale;Notes\na red, blue heart;7;2,5;x\na ring\n\n"),
        ("a.csv", ',prompt,seed,guidance_scale\n0,"a red, blue heart",7.0,2.5\n1,a ring,,'),
        ("a.txt", "prompt\tseed\tguidance_scale\na red, blue heart\t7\t2.5\na ring\t\t\n"),
        (
            "a.jsonl",
            '{"Prompt": "a red, blue heart", "seed": "7", "guidance_scale": 2.5}\n\n'
            '{"prompt": "a ring", "seed": NaN, "size": "", "steps": null, "id": 3}\n',
        ),
    ],
)
@pytest.mark.parametrize(("mark", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_files_as_they_are_saved(read, name, text, mark, end):
    assert list(read(name, mark + text.replace("\n", end)).values()) == CLEAN


def test_plain_prompts(read):
    prompts = {2: {"prompt": "a, b"}, 4: {"prompt": "# c"}}
    assert read("a.txt", "\n a, b \n\n\\# c") == read("a.csv", 'prompt\na, b\n\n"# c"') == prompts


def test_sizes_and_paths(read):
    (row,) = read("a.csv", 'prompt,size,lora,mask\na,96 X 64,"x:0,5; /y",m.png').values()
    loras = [(Path("/here/x"), 0.5), (Path("/y"), 1)]
    assert row == {"prompt": "a", "width": 96, "height": 64, "lora": loras, "mask": "/here/m.png"}


def test_a_bad_row_takes_no_other_with_it(read):
    rows = read("a.csv", 'prompt,seed\n"open,1\nb,2\n"c\nd",3\ne,f,4\n,5\ng,1.23457E+12\nh,6')
    assert [rows[number]["seed"] for number in (3, 4, 8)] == [2, 3, 6]
    for number, cause in {2: "quotes", 5: "no heading", 6: "no prompt", 7: "whole number"}.items():
        assert cause in rows[number]
    lines = ["{a", "[1]", '{"prompt": 1}', '{"prompt": "a", "sead": 1}', '{"seed": 1, "seed": 2}']
    causes = ["not JSON", "not an object", "must be text", "'sead', which", "'seed' twice"]
    *errors, last = read("a.jsonl", "\n".join([*lines, '"a"'])).values()
    assert [cause in error for cause, error in zip(causes, errors, strict=True)] == [True] * 5
    assert last == {"prompt": "a"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "a red heart\na ring", "no prompt column"),
        ("a.csv", "prompt,sead\na,1", "'sead', which is none of"),
        ("a.txt", "prompt,sead\na,1", "'sead', which is none of"),
        ("a.json", '{\n"prompt": "a"\n}', "one JSON array or object"),
        ("a.csv", "prompt,seed,Seed\na,1,2", "'seed' twice"),
        ("a.txt", "a ring".encode("utf-16"), "not UTF-8"),
        ("a.txt", "a ring".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", ("prompt\n" + "a\n" * 9000 + "café").encode("cp1252"), "line 9002 .* 0xE9"),
        ("a.rtf", "{\\rtf1\\ansi\n\\f0 a ring}", "is RTF markup"),
        ("a.txt", "{\\rtf1\\ansi\n\\f0 a ring}", "is RTF markup"),
        ("a.txt", "<!DOCTYPE html>\n<p>a ring", "is HTML markup"),
        ("a.docx", "PK", "formatted document"),
        ("a.csv", "prompt,cfg\na,7", "If it means guidance_scale"),
        ("a.csv", "prompt,model\na,demo", "A row cannot set it"),
        ("a.txt", "cat,prompt,neon\na ring", "could be a prompt or a header"),
        ("a.json", '[{"prompt": "a"}]', "one JSON array"),
        ("a.xlsx", "PK", "Save its sheet as CSV"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_one_error(read, name, content, cause):
    with pytest.raises(BytefusionError, match=cause):
        read(name, content)


PROMPTS = st.text('ab ,;\t"\né\u2028{', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(PROMPTS, st.integers(0, 2**63)), min_size=1), st.sampled_from(",;\t"))
def test_whatever_was_written_is_read(read, rows, separator):
    if separator == "\t":  # a quoted tab cannot be told from literal quotes around a separator
        rows = [(prompt.replace("\t", " "), seed) for prompt, seed in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("prompt", "seed"), *rows])
    wanted = [{"prompt": prompt, "seed": seed} for prompt, seed in rows]
    assert read("a.csv", text.getvalue()) == dict(enumerate(wanted, 2))
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in wanted)
    assert read("a.jsonl", lines) == dict(enumerate(wanted, 1))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "# my prompts\na ring\n  ## disabled\n#\n"),
        ("a.txt", "\ufeffprompt\n# a star\na ring\n\ufeffprompt\n"),
        ("a.csv", '# by me\nprompt,seed\n# "a star,1\na ring,\nPrompt,Seed'),
        ("a.csv", 'Shapes,\n"",""\nprompt,seed\na ring,'),
        ("a.txt", "```text\na ring\n```"),
        ("a.csv", "```csv\nprompt,seed\na ring,\n```\n"),
        ("a.jsonl", '# by me\n{"prompt": "a ring"}\n# {"prompt": "a star"}'),
    ],
)
def test_comments_titles_and_repeated_headers_are_not_prompts(read, name, text):
    assert list(read(name, text).values()) == [{"prompt": "a ring"}]


def test_a_line_that_could_be_a_hashtag_is_an_error(read):
    assert "comment or a hashtag" in read("a.txt", "#neon city")[1]
    rows = read("a.csv", 'prompt,seed\n#a ring,1\n"#neon city",2')
    assert "comment or a hashtag" in rows[2]
    assert rows[3] == {"prompt": "#neon city", "seed": 2}


def test_the_word_prompt_within_a_prompt_is_no_header(read):
    assert read("a.txt", "a sign, prompt, in neon") == {1: {"prompt": "a sign, prompt, in neon"}}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("a red circle, on blue", "It has 2 of 3 cells, and 'on blue' is read as negative_prompt"),
        ("a poster, 1920", "It has 2 of 3 cells, and '1920' is read as negative_prompt"),
        ("a red circle, on blue,,", "It has 4 of 3 cells"),
        ('"a red circle",blue', {"prompt": "a red circle", "negative_prompt": "blue"}),
        ("a red circle,blue,", {"prompt": "a red circle", "negative_prompt": "blue"}),
        ("a red circle", {"prompt": "a red circle"}),
    ],
)
def test_an_unquoted_comma_does_not_make_a_negative_prompt(read, row, expected):
    actual = read("a.csv", f"prompt,negative_prompt,seed\n{row}")[2]
    assert actual.startswith(expected) if isinstance(expected, str) else actual == expected


def test_a_complete_row_that_looks_like_one_prompt_gets_a_warning(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,negative_prompt\na circle, on blue\na ring,blurry")
    first_row, second_row = read_rows(tmp_path / "a.csv", ColumnSelector())
    assert "'on blue' is read as negative_prompt" in first_row.warning
    assert second_row.warning is None


def test_quotes_in_a_tsv_are_text(read):
    prompts = ['"S A L E" on a wall', '"an open quote', "a ring", 'a record of 12"', '"b']
    lines = [f"{prompt}\tSigns\t" for prompt in prompts]
    rows = read("a.tsv", "\n".join(["Prompt\tCategory\tNote", *lines]))
    assert [row["prompt"] for row in rows.values()] == prompts


def test_the_size_of_a_captioned_photograph_is_not_the_image_size(read, caplog):
    text = "id\timage_id\tcaption\theight\twidth\tfile_name\n1\t9\ta ring\t427\t640\t9.jpg"
    assert read("a.tsv", text) == {2: {"prompt": "a ring"}}
    assert "'image_id', 'height', 'width', 'file_name'" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "prompt,Long Text,width,seed\nx,a ring,427,3"),
        ("a.jsonl", '{"prompt": "x", "long_text": "a ring", "width": 427, "seed": 3}'),
    ],
)
def test_columns_can_be_chosen_and_ignored(read, caplog, name, text):
    rows = read(name, text, prompt_column="long text", ignored=["Width", "heigth"])
    assert list(rows.values()) == [{"prompt": "a ring", "seed": 3}]
    assert "--ignore-column 'heigth' has no effect" in caplog.text


def test_webui_option_lines_are_parsed(read):
    line = '--prompt a red "barn, old" --negative_prompt "" --seed=7 --cfg_scale 2.5'
    expected = {"prompt": "a red barn, old", "negative_prompt": "", "seed": 7}
    assert read("a.txt", f"{line}\na barn -- at dusk") == {
        1: expected | {"guidance_scale": 2.5},
        2: {"prompt": "a barn -- at dusk"},
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('--prompt "a" --n_iter 2', "'--n_iter', which is none of"),
        ('--prompt "a', "no closing quotation"),
        ("--prompt a --seed", "--seed has no value"),
        ("--prompt a --prompt b", "--prompt twice"),
        ("--seed 7", "no prompt"),
        ("a barn --seed 7", "options after plain text"),
        ("a barn --n blurry --w 512", "options after plain text"),
    ],
)
def test_other_option_lines_are_errors(read, line, cause):
    assert cause in read("a.txt", line)[1]


def test_an_option_line_in_a_table_is_an_error(read):
    assert "WebUI's options" in read("a.csv", "prompt\n--prompt a --seed 7")[2]


def test_calibration_and_compare_read_text_files_like_batch(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("prompt\n# shapes\na ring\n\\#1 fan\n")
    assert read_prompts(path) == ["a ring", "#1 fan"]
    for text, cause in [("a\n--prompt b", "line 2: It sets options"), ("{\\rtf1 a}", "RTF")]:
        path.write_text(text)
        with pytest.raises(BytefusionError, match=cause):
            read_prompts(path)
