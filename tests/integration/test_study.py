"""`agespan study`: write a perception study, answer it in a browser, and score the answer files."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import agespan
from agespan.cli import app
from agespan.manifests.dataset import Dataset
from agespan.reports.contact_sheet import to_jpeg_data_url
from tests.support.common import open_standalone_page

QUESTIONS_PER_KIND = 6
CANDIDATE_COUNT = 4
AGE_LABELS_BY_GROUP = {
    "child": "under 15",
    "teenager": "15 to",
    "youngadults": "30 to",
    "middleaged": "40 to",
    "elderly": "50 to",
    "old": "over 65",
}


@pytest.fixture(scope="module")
def dataset_directory(finished_run, tmp_path_factory):
    """A copy of the dataset that this module's tests share."""
    run_directory, _ = finished_run
    return shutil.copytree(run_directory / "dataset", tmp_path_factory.mktemp("study") / "dataset")


@pytest.fixture(scope="module")
def study(dataset_directory):
    return agespan.study(dataset_directory, questions=QUESTIONS_PER_KIND)


@pytest.fixture(scope="module")
def anonymous_study(dataset_directory, finished_run, tmp_path_factory):
    run_directory, _ = finished_run
    output_directory = tmp_path_factory.mktemp("anonymous")
    return agespan.study(dataset_directory, out=output_directory, versus=run_directory / "dataset", anonymous=True)


@pytest.fixture(scope="module")
def correctly_answered_page(browser, dataset_directory, study, tmp_path_factory):
    """The page with every answer derived from the manifest rows of its images, and not from the key."""
    dataset = Dataset(dataset_directory)
    rows_by_data_url = {to_jpeg_data_url(jpeg): row for row, jpeg in dataset.iter_images(dataset.read_rows())}
    page = open_standalone_page(browser, Path(study["page"]), tmp_path_factory.mktemp("page"))
    for fieldset in page.locator("fieldset").all():
        data_urls = fieldset.locator("img").evaluate_all("images => images.map(image => image.src)")
        reference_row, *option_rows = [rows_by_data_url[data_url] for data_url in data_urls]
        locate_correct_option(fieldset, reference_row, option_rows).check()
    return page


@pytest.fixture(scope="module")
def answers_directory(browser, study, correctly_answered_page, tmp_path_factory):
    """One respondent's correct answers, saved twice, and another's wrong answer to the first question only."""
    directory = tmp_path_factory.mktemp("answers")
    download_answers(correctly_answered_page, directory / "correct.json")
    shutil.copy(directory / "correct.json", directory / "correct (1).json")

    page = open_standalone_page(browser, Path(study["page"]), tmp_path_factory.mktemp("page"))
    wrong_index = (read_key_entries(study)[0]["expected"] + 1) % CANDIDATE_COUNT
    page.locator("fieldset").first.get_by_role("radio").nth(wrong_index).check()
    download_answers(page, directory / "wrong.json")
    return directory


def read_key_entries(study):
    key_path = Path(study["page"]).with_name(f"key-{study['study']}.json")
    return json.loads(key_path.read_bytes())["questions"]


def locate_correct_option(fieldset, reference_row, option_rows):
    """Return the radio button that answers an age, identity or preference question, told apart by their images."""
    if not option_rows:
        return fieldset.get_by_label(AGE_LABELS_BY_GROUP[reference_row.group])
    if reference_row.is_aged:
        index = [row.identity for row in option_rows].index(reference_row.identity)
    else:
        similarities = [row.similarity for row in option_rows]
        index = similarities.index(max(similarities))
    return fieldset.get_by_role("radio").nth(index)


def download_answers(page, path):
    with page.expect_download() as download:
        page.get_by_role("button").click()
    download.value.save_as(path)


def test_page_escapes_markup_in_names(correctly_answered_page):
    assert "<b>Secret é" in correctly_answered_page.inner_text("body")
    assert correctly_answered_page.locator("b").count() == 0


def test_page_does_not_contain_the_key(correctly_answered_page):
    assert "expected" not in correctly_answered_page.content()


def test_page_counts_the_answered_questions(correctly_answered_page):
    assert correctly_answered_page.inner_text("output") == "18 of 18 answered"


def test_respondent_with_two_files_counts_once(dataset_directory, answers_directory):
    assert agespan.study(dataset_directory, answers=[answers_directory])["respondents"] == 2


def test_answers_are_scored_by_question_kind(dataset_directory, answers_directory):
    scores_by_kind = agespan.study(dataset_directory, answers=[answers_directory])["results"]
    actual = {
        kind: (score["answers"], score["rate"], round(score["chance"], 2)) for kind, score in scores_by_kind.items()
    }
    assert actual == {"who": (7, 0.5, 0.25), "age": (6, 1, 0.17), "better": (6, 1, 0.5)}


def test_command_line_prints_the_score_table(dataset_directory, answers_directory):
    result = CliRunner().invoke(app, ["study", str(dataset_directory), str(answers_directory / "correct.json")])
    assert "Who is this" in result.stdout


def test_anonymous_page_has_no_name(anonymous_study):
    assert "Secret" not in Path(anonymous_study["page"]).read_text()


def test_anonymous_page_has_no_real_photo(anonymous_study, dataset_directory):
    html = Path(anonymous_study["page"]).read_text()
    dataset = Dataset(dataset_directory)
    real_rows = [row for row in dataset.read_rows() if row.kind == "real"]
    assert [row.key for row, jpeg in dataset.iter_images(real_rows) if to_jpeg_data_url(jpeg) in html] == []


def test_two_versions_appear_in_both_orders(anonymous_study):
    assert {entry["expected"] for entry in read_key_entries(anonymous_study) if entry["kind"] == "better"} == {0, 1}


@pytest.mark.parametrize(
    ("changed_fields", "message"),
    [
        ({"study": "0" * 12}, "whose key is not in"),
        ({"study": "../../x"}, "not an answer file"),
        ({"answers": {"0": 9}}, "does not offer"),
        ({"answers": {"-1": 0}}, "not an answer file"),
    ],
)
def test_answer_file_that_does_not_match_the_study_is_rejected(
    dataset_directory, study, tmp_path, changed_fields, message
):
    valid_fields = {"study": study["study"], "respondent": "1", "answers": {"0": 0}}
    answers_path = tmp_path / "answers.json"
    answers_path.write_text(json.dumps(valid_fields | changed_fields))
    with pytest.raises(agespan.InputError, match=message):
        agespan.study(dataset_directory, answers=[answers_path])
