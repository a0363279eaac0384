"""`agespan evaluate` on datasets, tables of photos, external probes and benchmarks."""

import csv
import json
import pickle
import shutil
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

import agespan
from agespan import InputError
from agespan.manifests.dataset import Dataset, iter_parquet_rows
from agespan.manifests.face_set import FaceSet
from agespan.manifests.shards import iter_stored_images
from tests.support.common import DEMO_MODELS, open_standalone_page, run_cli

MARKUP_VALUE = "<i>f</i>"
FOLD_COUNT = 10
PAIRS_PER_FOLD_AND_CLASS = 3


class Evaluation(NamedTuple):
    result: dict
    output_directory: Path


@pytest.fixture(scope="module")
def built_dataset(finished_run):
    """The dataset of `finished_run`. Tests must not change it."""
    run_directory, _ = finished_run
    return Dataset(run_directory / "dataset")


def test_dataset_rates_equal_those_that_finetune_reported(finished_run, built_dataset):
    run_directory, run_result = finished_run
    matcher_flags = ["--matcher", DEMO_MODELS.matcher.source, "--matcher", run_directory / "finetune/matcher.onnx"]
    result = json.loads(run_cli("evaluate", built_dataset.root, *matcher_flags, "--json").stdout)
    assert list(result["matchers"]) == ["matcher.onnx", "matcher.onnx (2)"]
    for name, expected_rates in run_result["finetune"]["test"]["scenarios"].items():
        assert result["scenarios"][name]["points"] == expected_rates["before"]["points"]
        assert result["results"]["scenarios"][name]["matcher.onnx (2)"]["eer"] == expected_rates["after"]["eer"]


@pytest.fixture(scope="module")
def table_evaluation(photos, tmp_path_factory):
    """An evaluation by sex of 8 identities with 6 photos, 5 years apart. The last also has a photo without a face."""
    directory = tmp_path_factory.mktemp("table")
    identity_directories = sorted(photos.iterdir())
    table_rows = [("path", "identity", "age", "sex")]
    for identity_index, identity_directory in enumerate(identity_directories):
        sex = MARKUP_VALUE if identity_index < 4 else "m"
        for photo_index, path in enumerate(sorted(identity_directory.iterdir())):
            table_rows.append((path, identity_directory.name, 20 + 5 * photo_index, sex))
    Image.new("RGB", (200, 200)).save(directory / "blank.png")
    table_rows.append(("blank.png", identity_directories[-1].name, "", "m"))
    table_path = directory / "photos.csv"
    with table_path.open("w", encoding="utf-8") as file:
        csv.writer(file).writerows(table_rows)
    result = agespan.evaluate(table_path, recipe="demo", out=directory / "out", breakdown=["Sex"])
    return Evaluation(result, directory / "out")


def test_table_is_evaluated_on_all_pairs(table_evaluation):
    scenarios = table_evaluation.result["scenarios"]
    assert list(scenarios) == ["ori-ori"]
    assert scenarios["ori-ori"]["genuine_pairs"] == 8 * 15 + 6  # The blank photo adds 6.
    assert scenarios["ori-ori"]["impostor_pairs"] == 28 * 36  # Pairs of identities × pairs of their photos.


def test_photo_without_face_is_failure_to_acquire(table_evaluation):
    result = table_evaluation.result
    assert result["results"]["failure_to_acquire"]["gallery"] == 1 / 49
    assert result["scenarios"]["ori-ori"]["points"][0]["fnmr"] >= 6 / 126


def test_table_is_broken_down_by_age_gap_and_column(table_evaluation):
    breakdowns = table_evaluation.result["scenarios"]["ori-ori"]["parts"]
    pair_counts = {part["value"]: part["genuine_pairs"] for part in breakdowns if part["by"] != "age group"}
    assert pair_counts == {"5–9": 8 * 5, "10–19": 8 * 7, "20–29": 8 * 3, MARKUP_VALUE: 60, "m": 66}
    assert table_evaluation.result["results"]["cross_age_pairs"] == 80


def test_page_shows_plots_and_escaped_column_values(table_evaluation, browser, tmp_path):
    page = open_standalone_page(browser, table_evaluation.output_directory / "evaluation.html", tmp_path)
    assert page.get_by_role("cell", name=MARKUP_VALUE).count() == 2  # With and without failures to acquire.
    assert page.locator("img").count() == 2


def test_output_files_contain_no_identity_name(table_evaluation):
    for path in table_evaluation.output_directory.iterdir():
        assert "Secret" not in path.read_text()


def write_probe(directory, file_name, jpeg):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / file_name).write_bytes(jpeg)


@pytest.fixture
def probe_directory(built_dataset, tmp_path):
    """The aged portraits of `built_dataset`, as IDENTITY/AGE_GROUP/KEY.jpg."""
    faces = FaceSet.from_dataset(built_dataset)
    aged_rows = [row for row in built_dataset.read_rows() if row.is_aged]
    for row, jpeg in built_dataset.iter_images(aged_rows, full_size=True):
        write_probe(tmp_path / "probes" / faces.get_identity_name(row.identity) / row.group, f"{row.key}.jpg", jpeg)
    return tmp_path / "probes"


def test_external_probes_score_like_the_same_images_in_the_dataset(built_dataset, probe_directory):
    expected = agespan.evaluate(built_dataset.root)["results"]
    actual = agespan.evaluate(built_dataset.root, probes=probe_directory)["results"]
    assert actual["age_error"] == pytest.approx(expected["age_error"], abs=1)
    for scenario in ("ori-mod", "mod-mod"):
        expected_rates = expected["scenarios"][scenario]["matcher.onnx"]
        actual_rates = actual["scenarios"][scenario]["matcher.onnx"]
        assert actual_rates["impostor_pairs"] == expected_rates["impostor_pairs"]
        assert actual_rates["eer"] == pytest.approx(expected_rates["eer"], abs=0.06)


def test_notes_report_copied_missing_and_unlabelled_probes(built_dataset, tmp_path):
    faces = FaceSet.from_dataset(built_dataset)
    gallery_row = next(row for row in faces.select_split("test").rows if row.role == "gallery")
    [(_, gallery_crop)] = iter_stored_images([gallery_row])
    write_probe(tmp_path / "probes" / faces.get_identity_name(gallery_row.identity), "1.jpg", gallery_crop)
    result = agespan.evaluate(built_dataset.root, probes=tmp_path / "probes", overrides={"photos.aligned": True})
    notes = " ".join(result["notes"])
    assert "1 probes nearly copy" in notes
    assert "1 of the 2 identities have no" in notes
    assert "error is unknown" in notes


def test_probe_of_unknown_identity_is_rejected(built_dataset, probe_directory):
    shutil.copytree(min(probe_directory.iterdir()), probe_directory / "Nobody")
    with pytest.raises(InputError, match="'Nobody', and the source has no such identity"):
        agespan.evaluate(built_dataset.root, probes=probe_directory)


class LfwPhoto(NamedTuple):
    name: str
    number: int
    crop: bytes


def write_lfw_photos(dataset, directory):
    """Write the source photos of `dataset` in LFW's layout, and return each with the crop that the build aligned."""
    real_rows = [row for row in dataset.read_rows() if row.kind == "real"]
    crops_by_key = {row.key: crop for row, crop in dataset.iter_images(real_rows)}
    lfw_photos = []
    for record in iter_parquet_rows(dataset.private_directory / "photos.parquet"):
        identity, _, photo_index = record["key"].split("_")
        name = f"P{identity}"
        number = int(photo_index) + 1
        (directory / name).mkdir(parents=True, exist_ok=True)
        Image.open(record["path"]).save(directory / name / f"{name}_{number:04d}.png")
        lfw_photos.append(LfwPhoto(name, number, crops_by_key[record["key"]]))
    return lfw_photos


def sample_fold_pairs(lfw_photos):
    """Return random pairs in LFW's order: each fold has its genuine pairs, and then its impostor pairs."""
    all_pairs = list(combinations(lfw_photos, 2))
    genuine_pairs = [(first, second) for first, second in all_pairs if first.name == second.name]
    impostor_pairs = [(first, second) for first, second in all_pairs if first.name != second.name]
    rng = np.random.default_rng(0)
    pairs = []
    for _ in range(FOLD_COUNT):
        for candidates in (genuine_pairs, impostor_pairs):
            pairs += [candidates[index] for index in rng.choice(len(candidates), PAIRS_PER_FOLD_AND_CLASS)]
    return pairs


def write_pair_list(path, pairs):
    lines = [f"{FOLD_COUNT}\t{PAIRS_PER_FOLD_AND_CLASS}\n"]
    for first, second in pairs:
        if first.name == second.name:
            lines.append(f"{first.name}\t{first.number}\t{second.number}\n")
        else:
            lines.append(f"{first.name}\t{first.number}\t{second.name}\t{second.number}\n")
    path.write_text("".join(lines))


def write_verification_set(path, images, genuine_flags):
    path.write_bytes(pickle.dumps((images, genuine_flags)))


def test_verification_set_and_pair_list_give_equal_rates(built_dataset, tmp_path):
    """The command aligns the pair list's photos, whereas the verification set holds the build's crops."""
    pairs = sample_fold_pairs(write_lfw_photos(built_dataset, tmp_path / "lfw"))
    write_pair_list(tmp_path / "pairs.txt", pairs)
    crops = [photo.crop for pair in pairs for photo in pair]
    genuine_flags = [first.name == second.name for first, second in pairs]
    write_verification_set(tmp_path / "pairs.bin", crops, genuine_flags)

    flags = ["--benchmark", tmp_path / "pairs.txt", "--recipe", "demo", "--out", tmp_path / "out"]
    process = run_cli("evaluate", tmp_path / "pairs.bin", *flags)

    assert "30 genuine and 30 impostor pairs in 10 folds" in process.stdout, process.stderr
    set_result, list_result = json.loads((tmp_path / "out/evaluation.json").read_text())["benchmarks"]
    assert set_result["matchers"] == list_result["matchers"]
    assert set_result["matchers"]["matcher.onnx"]["accuracy"] > 0.7


class FunctionModule(torch.nn.Module):
    """Wraps a function of tensors, so that it can be exported to ONNX."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("forward", "expected_cause"),
    [
        pytest.param(lambda images: images * 2, "not 3×112×112", id="image"),
        pytest.param(lambda images: images.flatten(1).mean(1, keepdim=True), "one number", id="scalar"),
        pytest.param(lambda images: (images.mean((2, 3)) - 9).log(), "not finite", id="nan"),
    ],
)
def test_matcher_with_invalid_output_is_rejected(photos, tmp_path, forward, expected_cause):
    matcher_path = tmp_path / "invalid.onnx"
    torch.onnx.export(FunctionModule(forward), (torch.zeros(1, 3, 112, 112),), matcher_path, dynamo=False)
    with pytest.raises(InputError, match=rf"invalid\.onnx.*{expected_cause}"):
        agespan.evaluate(photos, recipe="demo", matchers=[matcher_path])


def test_detector_is_rejected_as_matcher(photos):
    with pytest.raises(InputError, match=r"matcher .*detector\.onnx"):
        agespan.evaluate(photos, recipe="demo", matchers=[DEMO_MODELS.detector.source])


def test_verification_set_with_invalid_image_is_rejected(tmp_path):
    write_verification_set(tmp_path / "pairs.bin", [b"text"] * 20, [True, False] * 5)
    with pytest.raises(InputError, match=r"pairs\.bin, image 0: not an image"):
        agespan.evaluate(tmp_path / "pairs.bin", recipe="demo")


def test_single_identity_is_rejected(photos):
    with pytest.raises(InputError, match="at least two identities"):
        agespan.evaluate(photos, recipe="demo", overrides={"photos.people": 1})


@pytest.fixture(scope="module")
def scored_evaluation(built_dataset, tmp_path_factory):
    """An evaluation of `built_dataset` and of one verification set, with the scores saved."""
    directory = tmp_path_factory.mktemp("scores")
    agespan.export(built_dataset.root, directory / "export", to="bin")
    benchmarks = [directory / "export/pairs.bin"]
    result = agespan.evaluate(built_dataset.root, benchmarks=benchmarks, out=directory / "out", scores=True)
    return Evaluation(result, directory / "out")


def assert_scores_reproduce_rates(path_prefix, expected_rates, expected_impostor_count):
    rates = agespan.metrics(f"{path_prefix}-genuine.txt", f"{path_prefix}-impostor.txt")
    assert rates["eer"] == expected_rates["eer"]
    assert [point["fnmr"] for point in rates["points"]] == [point["fnmr"] for point in expected_rates["points"]]
    assert rates["impostor_pairs"] == expected_impostor_count


def test_saved_scores_reproduce_scenario_rates(scored_evaluation):
    for scenario, rates in scored_evaluation.result["scenarios"].items():
        path_prefix = scored_evaluation.output_directory / f"scores/matcher-1-{scenario}"
        assert_scores_reproduce_rates(path_prefix, rates, rates["impostor_pairs"])


def test_saved_scores_reproduce_benchmark_rates(scored_evaluation):
    [benchmark] = scored_evaluation.result["benchmarks"]
    [rates] = benchmark["matchers"].values()
    path_prefix = scored_evaluation.output_directory / "scores/benchmark-1/matcher-1"
    assert_scores_reproduce_rates(path_prefix, rates, benchmark["impostor_pairs"])


def test_overwrite_removes_stale_scores(built_dataset, scored_evaluation, tmp_path):
    output_directory = shutil.copytree(scored_evaluation.output_directory, tmp_path / "out")
    agespan.evaluate(built_dataset.root, out=output_directory, overwrite=True)
    assert not list(output_directory.glob("scores/**/*.txt"))
