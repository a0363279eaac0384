"""Datasets that an editing engine builds, and the commands that read them."""

import json
import random
import shutil
from collections import Counter
from contextlib import ExitStack
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import vgg

import agespan
from agespan import InputError
from agespan.config.recipe import load_recipe
from agespan.evaluation.perception.questions import QuestionSampler
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.splits import SplitSettings, assign_splits
from agespan.recfinetune.controls import build_training_sets
from agespan.reports.build_report import write_build_report
from agespan.reports.comparison import compute_variant_metrics
from agespan.synth.driver.builder import DatasetBuilder
from tests.support.common import MINIMAL_OVERRIDES, open_standalone_page

pytestmark = pytest.mark.usefixtures("warm_cluster")

EDITING_OVERRIDES = MINIMAL_OVERRIDES | {
    "engine": "diffusion",
    "edit.steps": 4,
    "sample.groups": ["child", "youngadults", "old"],
    "workers": 1,
}
PHOTOS_PER_IDENTITY = 6
GALLERY_PHOTOS_PER_IDENTITY = 3
COPY_REASON = "copy of a photo"


def save_random_vgg16(directory):
    """Write VGG-16's convolutions with random weights, under timm's tensor names."""
    torch.manual_seed(0)
    features = vgg.make_layers(vgg.cfgs["D"])
    for layer in features:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    directory.mkdir()
    save_file(features.state_dict(prefix="features."), directory / "model.safetensors")


def keep_one_photo_per_training_identity(collection):
    photo_counts = {directory.name: PHOTOS_PER_IDENTITY for directory in collection.iterdir()}
    for entry in assign_splits(photo_counts, SplitSettings(), seed=0, stored_entries=[]):
        if entry.split == "train":
            for path in sorted((collection / entry.name).iterdir())[1:]:
                path.unlink()


class EditingRun(NamedTuple):
    dataset: Dataset
    result: dict


@pytest.fixture(scope="module")
def editing_run(photos, tmp_path_factory):
    """One `agespan run` with the diffusion editor, in which each training identity has one photo."""
    directory = tmp_path_factory.mktemp("edited")
    collection = shutil.copytree(photos, directory / "photos")
    keep_one_photo_per_training_identity(collection)
    save_random_vgg16(directory / "vgg")
    overrides = EDITING_OVERRIDES | {"gates": ["one_face", "no_copy"], "models.lpips": directory / "vgg"}
    result = agespan.run(collection, directory / "out", recipe="demo", overrides=overrides)
    return EditingRun(Dataset(directory / "out/dataset"), result)


@pytest.fixture(scope="module")
def rows(editing_run):
    return editing_run.dataset.read_rows()


@pytest.fixture(scope="module")
def aged_test_rows(rows):
    """The rows of all age edits in the test split, whether or not their images were stored."""
    return [row for row in rows if row.split == "test" and row.target_age]


def test_identities_with_one_photo_are_built(editing_run, rows):
    photo_counts = Counter(row.identity for row in rows if row.split == "train" and row.kind == "real")
    assert list(photo_counts.values()) == [1, 1, 1, 1]
    assert editing_run.result["build"]["failed"] == []


def test_edited_dataset_passes_both_audits(editing_run):
    assert editing_run.result["audit"]["ok"]
    assert agespan.audit(editing_run.dataset.root, deep=True)["ok"]


def test_matcher_trains_on_every_stored_age_edit(editing_run, rows):
    aged_image_count = sum(row.is_aged for row in rows if row.split == "train" and row.shard)
    assert aged_image_count > 15
    assert editing_run.result["finetune"]["training"]["after"]["images"]["aged"] == aged_image_count


def test_editing_uses_no_regularization_set(editing_run):
    assert "regularization" not in editing_run.dataset.read_info().models
    assert not (editing_run.dataset.private_directory / "regularization").exists()


def test_each_edit_refers_to_source_photo_of_its_identity(rows):
    rows_by_key = {row.key: row for row in rows}
    edit_rows = [row for row in rows if row.kind != "real"]
    assert {row.kind for row in edit_rows} == {"edited"}
    for row in edit_rows:
        source_row = rows_by_key[row.source]
        assert source_row.role == "source"
        assert source_row.identity == row.identity


def test_genuine_pairs_never_share_a_source_photo(editing_run, aged_test_rows):
    probes = [row for row in aged_test_rows if row.reason != COPY_REASON]
    expected_pair_count = sum(
        first.identity == second.identity and first.group != second.group and first.source != second.source
        for first, second in combinations(probes, 2)
    )
    assert expected_pair_count > 0
    scenarios = editing_run.result["finetune"]["test"]["scenarios"]
    assert scenarios["mod-mod"]["before"]["genuine_pairs"] == expected_pair_count
    assert scenarios["ori-mod"]["before"]["genuine_pairs"] == GALLERY_PHOTOS_PER_IDENTITY * len(probes)


def test_exported_pairs_never_share_a_source_photo(editing_run, rows, tmp_path):
    agespan.export(editing_run.dataset.root, tmp_path / "export", to="bin", splits=["validation", "test"])
    pairs = json.loads((tmp_path / "export/pairs.json").read_text())
    assert pairs
    sources_by_key = {row.key: row.source for row in rows if row.shard}
    for first_key, second_key, *_ in pairs:
        assert sources_by_key[first_key] != sources_by_key[second_key]


def test_study_never_uses_source_photo_as_reference(rows):
    stored_rows = [row for row in rows if row.shard]
    questions = QuestionSampler(stored_rows, {}, None, random.Random(0)).sample_questions(50)
    reference_splits = {question.reference_image.row.split for question in questions if question.kind == "who"}
    # The only photo of a training identity is the source of all its edits.
    assert reference_splits == {"validation", "test"}


def test_edit_that_copies_its_source_is_not_stored(rows):
    copies = [row for row in rows if (row.resemblance or 0) > 0.998]
    assert {row.split for row in copies} >= {"train", "test"}
    assert {row.reason for row in copies} == {COPY_REASON}
    assert {row.shard for row in copies} == {None}


def test_copies_count_as_unchanged_edits_not_as_failures_to_acquire(editing_run, aged_test_rows):
    test_result = editing_run.result["finetune"]["test"]
    assert test_result["failure_to_acquire"]["probes"] == 0
    assert test_result["probes"] + test_result["unchanged_edits"] == len(aged_test_rows)


def test_age_error_includes_copies(editing_run, aged_test_rows):
    expected_age_error = fmean(row.age_error for row in aged_test_rows)
    assert editing_run.result["finetune"]["test"]["age_error"] == pytest.approx(expected_age_error)


def test_real_only_is_the_only_control_for_edits(rows):
    assert list(build_training_sets(rows, include_controls=True, seed=0)) == ["after", "real_only"]


def test_rejected_reconstructions_give_no_warning(editing_run):
    assert not any("reconstruction" in warning for warning in editing_run.result["build"]["warnings"])


def test_lpips_is_reported_per_target(editing_run, rows):
    lpips_by_label = {group["label"]: group["lpips"] for group in editing_run.result["build"]["groups"]}
    assert 0 < lpips_by_label["reconstruction"] < lpips_by_label["old"]
    assert lpips_by_label["old"] == pytest.approx(fmean(row.lpips for row in rows if row.group == "old"))


def test_edit_metrics_are_reported_per_target(editing_run):
    metrics_by_label = {metrics["label"]: metrics for metrics in editing_run.result["build"]["measures"]["edits"]}
    assert metrics_by_label["old"]["real_photos"] == 0
    assert 0 < metrics_by_label["old"]["similarity"] < 1


def test_report_page_shows_edit_metrics(editing_run, browser, tmp_path):
    page = open_standalone_page(browser, editing_run.dataset.root / "report.html", tmp_path)
    assert "CUSP's metrics" in page.inner_text("body")


def test_variant_with_only_copies_still_has_metrics(photos, tmp_path):
    overrides = EDITING_OVERRIDES | {
        "gates": ["no_copy"],
        "limits.no_copy": -1,
        "photos.people": 2,
        "edit.identity_guidance": 0,
        "split": {"validation": 1, "test": 0},
    }
    recipe = load_recipe("demo", overrides)
    with ExitStack() as cleanup:
        builder = DatasetBuilder(photos, tmp_path / "out", recipe, cleanup)
        plan = builder.plan_jobs(builder.resolve_models())
        result = builder.generate_dataset(plan, write_build_report)
    assert result["images"]["kept"] == 0
    assert result["measures"]["fnmr"] is None

    store = BuildStateStore(builder.dataset)
    records = [store.read_job_record(entry.identity) for entry in plan.job_planner.identities]
    aged_targets = [target for target in recipe.sample.targets if target.age]
    metrics = compute_variant_metrics(records, result["measures"], aged_targets)
    assert metrics["genuine_pairs"] == 0
    assert metrics["yield"] == 0
    assert metrics["age_error"] > 0


@pytest.fixture(scope="module")
def editor(photos, tmp_path_factory):
    """The path of a tiny editor that trained on the first four identities, labelled with the ages 20 to 43."""
    directory = tmp_path_factory.mktemp("editor")
    photo_paths = sorted(photos.glob("*/*.jpg"))[: 4 * PHOTOS_PER_IDENTITY]
    lines = [f'"{path}","{path.parent.name}",{age}' for age, path in enumerate(photo_paths, start=20)]
    table_path = directory / "photos.csv"
    table_path.write_text("\n".join(["path,identity,age", *lines]))
    overrides = {"editor.size": 32, "editor.width": 16, "editor.steps": 1}
    return agespan.train_editor(table_path, directory / "editor", recipe="demo", overrides=overrides)["editor"]


@pytest.fixture(scope="module")
def engine_comparison(photos, editor, tmp_path_factory):
    """The result of comparing `editor` with DreamBooth, on two identities that `editor` did not train on."""
    directory = tmp_path_factory.mktemp("comparison")
    for identity_directory in sorted(photos.iterdir())[-2:]:
        shutil.copytree(identity_directory, directory / "photos" / identity_directory.name)
    overrides = EDITING_OVERRIDES | {
        "models.editor": editor,
        "sample": {"ages": [40], "keep": 1},
        "personalize.losses.prior": 0,
    }
    engines = {"engine": ["network", "dreambooth"]}
    return agespan.compare(directory / "photos", directory / "out", vary=engines, recipe="demo", overrides=overrides)


def test_compared_engines_have_equal_pair_counts(engine_comparison):
    assert [variant["genuine_pairs"] for variant in engine_comparison["variants"]] == [6, 6]


def test_only_the_editing_variant_has_edits(engine_comparison):
    network_variant, dreambooth_variant = engine_comparison["variants"]
    assert {row.kind for row in Dataset.open(network_variant["dataset"]).read_rows()} == {"real", "edited"}
    assert dreambooth_variant["edits"] is None


def test_comparison_page_shows_edit_metrics(engine_comparison, browser, tmp_path):
    page = open_standalone_page(browser, engine_comparison["report"], tmp_path)
    assert "Reconstruction LPIPS" in page.inner_text("body")


def build_test_split_with_editor(photos, output_directory, editor, overrides=None):
    editor_overrides = {
        "engine": "network",
        "models.editor": editor,
        "workers": 1,
        "split": {"test": 1, "validation": 0},
    }
    return agespan.build(photos, output_directory, recipe="demo", overrides=editor_overrides | (overrides or {}))


def test_age_outside_editor_range_is_rejected(photos, editor, tmp_path):
    with pytest.raises(InputError, match=r"sample\.groups asks for age 9, and the editor knows only 20 to 43"):
        build_test_split_with_editor(photos, tmp_path / "out", editor)


def test_editor_that_trained_on_held_out_photos_is_rejected(photos, editor, tmp_path):
    with pytest.raises(InputError, match="trained on 12 of the photos that are held out"):
        build_test_split_with_editor(photos, tmp_path / "out", editor, {"sample.ages": [30]})
