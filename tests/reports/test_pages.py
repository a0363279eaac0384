"""The HTML pages of a finished run, as a browser displays them."""

import pytest

from tests.support.common import open_standalone_page

IDENTITY_COUNT = 8
GENERATED_GROUP_COUNT = 7  # Six age groups and the reconstruction.


@pytest.fixture(scope="module")
def page_opener(browser, finished_run, tmp_path_factory):
    """A function that opens a page, given its path relative to the run's directory."""
    run_directory, _ = finished_run

    def open_page(relative_path):
        return open_standalone_page(browser, run_directory / relative_path, tmp_path_factory.mktemp("page"))

    return open_page


class TestMatcherPage:
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, page_opener):
        return page_opener("finetune/report.html")

    def test_each_scenario_has_two_plots(self, page):
        assert page.locator(".plots img").count() == 6

    def test_contact_sheet_has_only_generated_images(self, page):
        assert page.locator(".sheet img").count() == IDENTITY_COUNT * GENERATED_GROUP_COUNT

    def test_fnmrs_are_those_of_the_json_result(self, page, finished_run):
        _, run_result = finished_run
        results_by_matcher = run_result["finetune"]["test"]["scenarios"]["mod-mod"]
        expected = [f"{results_by_matcher[name]['points'][0]['fnmr']:.3f}" for name in ("before", "after")]
        cells = page.locator("tr", has_text="Mod-Mod").first.locator("td").all_inner_texts()
        assert [cell.split()[0] for cell in cells[2:4]] == expected

    def test_age_mae_is_shown(self, page):
        assert "Age MAE" in page.inner_text("body")


class TestPrivateDatasetPage:
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, page_opener):
        return page_opener("dataset/private/report.html")

    def test_names_are_shown_with_their_markup_escaped(self, page):
        assert "<b>Secret é" in page.inner_text("body")
        assert page.locator("b").count() == 0

    def test_contact_sheet_also_has_a_photo_of_each_identity(self, page):
        assert page.locator(".sheet img").count() == IDENTITY_COUNT * (GENERATED_GROUP_COUNT + 1)


class TestShareableDatasetPage:
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, page_opener):
        return page_opener("dataset/report.html")

    def test_contact_sheet_has_only_generated_images(self, page):
        assert page.locator(".sheet img").count() == IDENTITY_COUNT * GENERATED_GROUP_COUNT

    def test_no_name_is_shown(self, page):
        html_before_images, _, _ = page.content().partition("base64")
        assert "Secret" not in html_before_images
        assert "Secret" not in page.inner_text("body")

    def test_estimated_ages_are_plotted(self, page):
        assert page.get_by_alt_text("Box plots").count() == 1

    def test_fnmr_of_a_group_with_too_few_pairs_is_omitted(self, page):
        cells = page.locator("h2:has-text('FNMR by age group') + div tr:has-text('elderly') td").all_inner_texts()
        assert cells == ["elderly", "12", *["too few pairs"] * 3]

    def test_fnmr_of_the_validation_split_has_no_warning(self, page, finished_run):
        _, run_result = finished_run
        assert run_result["build"]["measures"]["fnmr"]["split"] == "validation"
        assert "Choose no settings" not in page.inner_text("body")

    @pytest.mark.parametrize("metric_title", ["FID", "KID", "Inception Score", "CLIPScore"])
    def test_metric_without_a_model_is_listed_as_not_computed(self, page, metric_title):
        assert "not computed" in page.locator("tr", has_text=metric_title).inner_text()
