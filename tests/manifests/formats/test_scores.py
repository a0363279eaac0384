"""Reading score files as spreadsheets, pandas, R and text editors save them."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agespan import InputError
from agespan.manifests.formats.scores import MAX_SCORE_FILE_BYTES, read_scores

PLAIN_TEXT = "0.452\n-0.25\n12\n1.5e-05\n"
FILE_VARIANTS = {
    "plain": PLAIN_TEXT,
    "Windows": "\ufeff" + PLAIN_TEXT.replace("\n", "\r\n"),
    "old Mac": PLAIN_TEXT.replace("\n", " \r \r"),
    "blank lines and spaces": "\n" + PLAIN_TEXT.replace("\n", " \n \t\n\xa0"),
    "no last line end": PLAIN_TEXT.strip(),
    "empty cells": PLAIN_TEXT.replace("\n", ",,\n"),
    "decimal commas": PLAIN_TEXT.replace(".", ",").replace("\n", ";\n"),
    "quoted": '"0,452"\n"−0,25"\n"+12"\n"1,5E-05"\n""\n',
    "concatenated": PLAIN_TEXT.replace("12", "\ufeff12"),
    "UTF-16": PLAIN_TEXT.replace("\n", "\r\n").encode("utf-16"),
    "named header": "Similarity score\n" + PLAIN_TEXT,
    "space-separated labels": "a a a/1 0.452\nb  c  c/1  -0.25\n1 2 3 12\nAda King b b/1 1.5e-05\n",
    "Windows-1252 labels": "Zoë;0,452;\nJosé;-0,25;\nRenée;12;\nÅsa;1,5E-05;\n".encode("cp1252"),
    "quoted labels": '"King, A",0.452\n"b ""c""",-0.25\nAda King,12\n7,"1.5e-05"\n',
    "title rows": "sep=,\n# Scores of run 7\nprobe,score\n" + "".join(f"a;b,{line}\n" for line in PLAIN_TEXT.split()),
    "pandas index": ",0\n0,0.452\n1,-0.25\n2,12.0\n3,1.5e-05\n",
    "pandas column numbers": "0\t1\t2\n" + "".join(f"a\tb\t{line}\n" for line in PLAIN_TEXT.split()),
    "named middle column": "probe,score,quality\n" + "".join(f"a,{line},0.9\n" for line in PLAIN_TEXT.split()),
    "R row names": '"score" "same"\n' + "".join(f'"1" {line} 1\n' for line in PLAIN_TEXT.split()),
}


@pytest.fixture(scope="module")
def score_path(tmp_path_factory):
    return tmp_path_factory.mktemp("scores") / "scores.txt"


def write_and_read(path, content):
    """Write `content`, which is text or bytes, to `path`, and return the scores that are read back."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_scores(path)


def parse_floats(text):
    return [float(word) for word in text.split()]


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_file_variant_gives_the_same_scores(score_path, variant):
    assert write_and_read(score_path, FILE_VARIANTS[variant]).tolist() == [0.452, -0.25, 12, 1.5e-05]


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_returned_array_is_writable(score_path, variant):
    assert write_and_read(score_path, FILE_VARIANTS[variant]).flags.writeable


@pytest.mark.parametrize("content", ["0,452\n0,444\n1,000", "12,5\n13", "12,5\n13,05"])
def test_other_lines_disambiguate_a_decimal_comma(score_path, content):
    assert write_and_read(score_path, content).tolist() == parse_floats(content.replace(",", "."))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "is empty"),
        ("\ufeff\r\n \n", "is empty"),
        ("score\n", "has a header but no scores"),
        ("failed\n0.5", "line 1: 'failed' is not one number"),
        ("0\n0.51\n0.73\n", "line 1: '0' may be a header"),
        ("3\r\n0.51\r\n0.73\r\n", "line 1: '3' may be a header"),
        ("0\t1\na\t0.73\n", "line 1: .* may be a header"),
        ("0.51 1\n0.73 1\n", "line 1: .* fraction before its last column"),
        ("0.1,0.2,0.3\n", "line 1: .* fraction before its last column"),
        ("a,b,0.5\nTotal,,0.5\n", "line 2: .* summary row"),
        ("87 1\n45 1\n", "line 1: .* like a label"),
        ("a b 0.5\nc d 0.6\ne 7\n", "line 3: .* the 3 columns"),
        ("a,b,0.5\nc,d,\n", "line 2: '' is not one number"),
        ("score,distance\n0.5,0.5\n", "line 1: .* could both be the scores"),
        ("1,234.5\n2,345.5\n", "line 1: .* is not one number"),
        ("0.5\r\n\r\n\r\nNaN", "line 4: 'NaN' is not a finite"),
        ("0.5\n-inf", "line 2: '-inf' is not a finite"),
        ("0.5\n1e999", "line 2: '1e999' is too large"),
        ("0.5\nNA", "line 2"),
        *((f"0.5\n1{separator}0.5", "line 2: .* is not one number") for separator in " \t,;"),
        ("987\n1,234", "line 2: the comma"),
        ("1,87\n0,12", "line 1: the comma"),
        ("0.5\n0,25", "line 2: the comma"),
        ("0.5".encode("utf-16-le"), "line 1: it has null characters"),
        pytest.param("0.5\n\n" * 300_000 + "x", "line 600001", id="late"),
        pytest.param("0.5\n" + "0.5 " * 600_000, "line 2: it has more than 100,000 characters", id="long"),
    ],
)
def test_error_names_file_and_line(score_path, content, expected_message):
    with pytest.raises(InputError, match=rf"scores\.txt.*{expected_message}"):
        write_and_read(score_path, content)


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        read_scores(tmp_path / "missing.txt")


def test_oversized_file_is_rejected(tmp_path):
    path = tmp_path / "oversized.txt"
    with path.open("wb") as file:
        file.truncate(MAX_SCORE_FILE_BYTES + 1)
    with pytest.raises(InputError, match="more than"):
        read_scores(path)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from(["\n", " \r\n \n"]))
def test_scores_round_trip_exactly(score_path, scores, line_separator):
    text = line_separator.join(repr(score) for score in scores)
    assert write_and_read(score_path, text).tolist() == scores


@given(st.binary() | st.text('0123456789+-.,eE;" \r\nnaif', max_size=12))
def test_arbitrary_content_gives_finite_scores_or_input_error(score_path, content):
    with suppress(InputError):
        scores = write_and_read(score_path, content)
        assert len(scores) > 0
        assert np.isfinite(scores).all()


@pytest.mark.parametrize("content", ["0\n5\n7", "0\n0.5\n0", "1\n0.9\n0.8", "0.0\n0.5", "12\n10.5"])
def test_integer_on_the_first_line_is_a_score_where_plausible(score_path, content):
    assert write_and_read(score_path, content).tolist() == parse_floats(content)


def test_zero_above_integer_scores_logs_a_warning(score_path, caplog):
    write_and_read(score_path, "0\n51\n73\n66\n")
    assert "scores.txt, line 1: '0' was read as a score" in caplog.text


@pytest.mark.parametrize("content", ["51\n0\n66\n", "score\n0\n51\n", "0\n0.5\n0\n"])
def test_zero_that_cannot_be_a_header_logs_nothing(score_path, caplog, content):
    write_and_read(score_path, content)
    assert caplog.text == ""


@given(
    st.lists(st.tuples(st.text("aé7_/", min_size=1, max_size=4), st.floats(-1e6, 1e6)), min_size=1, max_size=5),
    st.sampled_from(" \t,;|"),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_labelled_scores_round_trip(score_path, rows, separator, encoding):
    text = "".join(f"{label}{separator}x{separator}{score:.17e}\n" for label, score in rows)
    assert write_and_read(score_path, text.encode(encoding)).tolist() == [score for _, score in rows]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*'01,;|" \t\n\n\r#\0\x0b\xa0a', "0.5", "score"]), max_size=12).map("".join))
def test_arbitrary_columns_give_finite_scores_or_input_error(score_path, content):
    with suppress(InputError):
        assert np.isfinite(write_and_read(score_path, content)).all()
