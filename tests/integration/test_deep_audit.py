"""`agespan audit --deep` and `--against`: faults that only models can detect, in datasets whose hashes are valid."""

import random
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import agespan
from agespan.biometrics.align import Face
from agespan.common.grouping import group_by
from agespan.common.hashing import compute_sha256
from agespan.demo_data.faces import render_face, write_photos
from agespan.demo_data.parameters import CartoonIdentity, RenderOptions
from agespan.manifests.build_state.sharding import ShardGroup, write_manifest, write_shards_and_rows
from agespan.manifests.build_state.store import BuildStateStore, get_crop_file_name, get_portrait_file_name
from agespan.manifests.dataset import Dataset
from agespan.manifests.images import encode_jpeg
from tests.support.common import open_standalone_page

PORTRAIT_SIZE = 128
REAL_PHOTO_AGE = 27
RECONSTRUCTION_AGE = 39
UNUSED_IDENTITY = 99
MARKUP_NAME = "<b>Secret é"


class EditableDataset:
    """A copy of a dataset whose rows and images are edited in memory, and then saved with valid hashes."""

    def __init__(self, source_directory, parent_directory):
        self.dataset = Dataset(shutil.copytree(source_directory, parent_directory / "dataset"))
        self._rng = random.Random(0)
        rows = self.dataset.read_rows()
        self._rows_by_key = {row.key: row for row in rows}
        self._images_by_file_name = {}
        for row, crop in self.dataset.iter_images(rows):
            self._images_by_file_name[get_crop_file_name(row.key)] = crop
        for row, portrait in self.dataset.iter_images(rows, full_size=True):
            self._images_by_file_name[get_portrait_file_name(row.key)] = portrait

    def list_rows(self, **field_values):
        """Return the rows that have an image and all of `field_values`."""
        stored_rows = [row for row in self._rows_by_key.values() if row.shard]
        return [row for row in stored_rows if field_values.items() <= vars(row).items()]

    def sample_row(self, **field_values):
        return self._rng.choice(self.list_rows(**field_values))

    def get_crop(self, row):
        return self._images_by_file_name[get_crop_file_name(row.key)]

    def get_portrait(self, row):
        return self._images_by_file_name[get_portrait_file_name(row.key)]

    def update_row(self, row, **field_values):
        self._rows_by_key[row.key] = replace(self._rows_by_key[row.key], **field_values)

    def set_crop(self, row, jpeg):
        self._images_by_file_name[get_crop_file_name(row.key)] = jpeg
        self.update_row(row, sha256=compute_sha256(jpeg))

    def set_portrait(self, row, jpeg):
        self._images_by_file_name[get_portrait_file_name(row.key)] = jpeg
        self.update_row(row, portrait_sha256=compute_sha256(jpeg))

    def save_changes(self):
        """Rewrite the shards, the manifest and the seal, and assert that an audit without models has no finding."""
        shards = {}
        shard_groups = []
        for split, rows in group_by(self._rows_by_key.values(), lambda row: row.split).items():
            shard_group = ShardGroup(split, 0, {})
            shards |= write_shards_and_rows(self.dataset, shard_group, rows, self._images_by_file_name)
            shard_groups.append(shard_group)
        info_changes = {"shards": shards, "manifest_sha256": write_manifest(self.dataset, shard_groups)}
        info = self.dataset.read_info().model_copy(update=info_changes)
        self.dataset.write_info(info.with_seal())
        assert agespan.audit(self.dataset.root)["findings"] == []


def render_identity(identity, age, options):
    rendering = render_face(CartoonIdentity.from_seed(0, 0, identity), age, options, PORTRAIT_SIZE)
    return Face(np.asarray(rendering.image), rendering.box, rendering.landmarks)


@pytest.fixture(scope="module")
def valid_dataset(finished_run, tmp_path_factory):
    """The directory of a built dataset, with each image replaced by a cartoon of its identity at its labelled age."""
    run_directory, _ = finished_run
    editable = EditableDataset(run_directory / "dataset", tmp_path_factory.mktemp("valid"))
    rng = np.random.default_rng(0)
    for row in editable.list_rows():
        if row.kind == "real":
            face = render_identity(row.identity, REAL_PHOTO_AGE, RenderOptions.sample_snapshot(rng))
        else:
            age = row.target_age or RECONSTRUCTION_AGE
            face = render_identity(row.identity, age, RenderOptions.sample_portrait(rng))
            editable.set_portrait(row, encode_jpeg(face.image, synthetic=False))
        editable.set_crop(row, encode_jpeg(face.extract_crop(), synthetic=False))
        editable.update_row(row, resemblance=0)
    editable.save_changes()
    return editable.dataset.root


@pytest.fixture
def editable(valid_dataset, tmp_path):
    return EditableDataset(valid_dataset, tmp_path)


@pytest.fixture
def shareable_dataset(valid_dataset, tmp_path):
    """A copy of `valid_dataset` without its real photos and its private files."""
    return shutil.copytree(valid_dataset, tmp_path / "dataset", ignore=shutil.ignore_patterns("real", "private"))


def test_valid_dataset_has_no_findings(valid_dataset, tmp_path):
    dataset = shutil.copytree(valid_dataset, tmp_path / "dataset")
    assert agespan.audit(dataset, deep=True, overrides={"limits.similarity": 0.25})["findings"] == []


def test_shareable_dataset_has_no_findings(shareable_dataset):
    assert agespan.audit(shareable_dataset, deep=True, recipe="demo") == {"ok": True, "findings": [], "report": None}


def test_shareable_dataset_needs_recipe_for_local_models(shareable_dataset):
    with pytest.raises(agespan.InputError, match="built with a local matcher"):
        agespan.audit(shareable_dataset, deep=True)


# Each of these functions injects one fault, and returns the key of a sample that the finding must list.


def truncate_crop(editable):
    row = editable.sample_row(kind="synthetic")
    editable.set_crop(row, editable.get_crop(row)[:-900])
    return row.key


def swap_in_crop_of_other_identity(editable):
    row = editable.sample_row(group="youngadults", split="train")
    impostor_row = editable.sample_row(group=row.group, split="test")
    editable.set_crop(row, editable.get_crop(impostor_row))
    return row.key


def replace_all_generated_crops_of_identity(editable):
    identity = editable.sample_row(split="train").identity
    rows = editable.list_rows(kind="synthetic", identity=identity)
    impostor_face = render_identity(UNUSED_IDENTITY, 30, RenderOptions())
    impostor_crop = encode_jpeg(impostor_face.extract_crop(), synthetic=True)
    for row in rows:
        editable.set_crop(row, impostor_crop)
    return min(row.key for row in rows)


def copy_real_photo_to_generated_row(editable):
    row = editable.sample_row(group="reconstruction")
    real_row = editable.sample_row(identity=row.identity, kind="real")
    editable.set_crop(row, editable.get_crop(real_row))
    return row.key


def copy_child_image_to_old_row(editable):
    row = editable.sample_row(group="old")
    child_row = editable.sample_row(identity=row.identity, group="child")
    editable.set_crop(row, editable.get_crop(child_row))
    editable.set_portrait(row, editable.get_portrait(child_row))
    return row.key


def label_youngest_photo_as_old(editable):
    row = min(editable.list_rows(kind="real"), key=lambda row: row.measured_age)
    editable.update_row(row, labelled_age=79)
    return row.key


def duplicate_test_identity_in_training(editable):
    duplicate_identity = editable.sample_row(split="train").identity
    original_identity = editable.sample_row(split="test").identity
    for row in editable.list_rows(identity=duplicate_identity):
        original_row = editable.sample_row(identity=original_identity, group=row.group)
        # The extra byte changes the hash, so that only the matcher can detect the duplicate.
        editable.set_crop(row, editable.get_crop(original_row) + b"\0")
    return f"{duplicate_identity:06d}_real_000"


def audit_single_finding(editable, expected_check, expected_severity):
    """Save and audit `editable`, assert that it has exactly the expected finding, and return that finding."""
    editable.save_changes()
    result = agespan.audit(editable.dataset.root, deep=True, recipe="demo")
    [finding] = result["findings"]
    assert finding["check"] == expected_check
    assert finding["severity"] == expected_severity
    assert finding["remedy"]
    assert result["ok"] == (expected_severity == "warning")
    return finding


@pytest.mark.parametrize(
    ("inject_fault", "expected_check", "expected_severity"),
    [
        (truncate_crop, "decoding", "error"),
        (swap_in_crop_of_other_identity, "drift", "warning"),
        (replace_all_generated_crops_of_identity, "drift", "warning"),
        (copy_real_photo_to_generated_row, "copies", "error"),
        (copy_child_image_to_old_row, "ages", "warning"),
        (label_youngest_photo_as_old, "ages", "warning"),
        (duplicate_test_identity_in_training, "collisions", "error"),
    ],
)
def test_fault_is_only_finding_and_lists_its_sample(editable, inject_fault, expected_check, expected_severity):
    faulty_key = inject_fault(editable)
    finding = audit_single_finding(editable, expected_check, expected_severity)
    assert faulty_key in finding["samples"]


def test_underrepresented_age_group_is_only_finding(editable):
    for row in editable.list_rows(group="old")[1:]:
        editable.update_row(row, reason="no face", shard=None, sha256=None, portrait_sha256=None)
    finding = audit_single_finding(editable, "balance", "warning")
    assert "old (1)" in finding["message"]


def write_disjoint_benchmark(directory):
    """Write photos of three identities that are not in the fixture `photos`."""
    write_photos(directory, identity_count=3, photos_per_identity=3, seed=7)


def test_disjoint_benchmark_has_no_findings(dataset, tmp_path):
    write_disjoint_benchmark(tmp_path / "benchmark")
    assert agespan.audit(dataset, against=[tmp_path / "benchmark"])["findings"] == []


class OverlapAudit(NamedTuple):
    result: dict
    page_path: Path
    shared_identities: set[int]


@pytest.fixture(scope="module")
def overlap_audit(finished_run, photos, tmp_path_factory):
    """An audit against a benchmark that has rotated photos of `MARKUP_NAME` and of a training identity, renamed."""
    run_directory, _ = finished_run
    directory = tmp_path_factory.mktemp("overlap")
    dataset = shutil.copytree(run_directory / "dataset", directory / "dataset")
    entries = BuildStateStore(Dataset(dataset)).read_identities()
    shared_entries = [
        next(entry for entry in entries if entry.name == MARKUP_NAME),
        next(entry for entry in entries if entry.split == "train"),
    ]
    benchmark = directory / "benchmark"
    write_disjoint_benchmark(benchmark)
    for index, entry in enumerate(shared_entries):
        identity_directory = benchmark / str(index)
        identity_directory.mkdir()
        photo_path = min((photos / entry.name).iterdir())
        Image.open(photo_path).rotate(5).save(identity_directory / "1.png")
    result = agespan.audit(dataset, against=[benchmark], out=directory / "out")
    return OverlapAudit(result, directory / "out/audit.html", {entry.identity for entry in shared_entries})


def test_identities_shared_with_benchmark_are_matched_by_face(overlap_audit):
    sample_keys = [key for finding in overlap_audit.result["findings"] for key in finding["samples"]]
    assert {int(key.split("_")[0]) for key in sample_keys} == overlap_audit.shared_identities


def test_training_identity_in_benchmark_fails_audit(overlap_audit):
    assert not overlap_audit.result["ok"]


def test_audit_page_shows_each_shared_identity_and_the_fix(overlap_audit, browser, tmp_path):
    page = open_standalone_page(browser, overlap_audit.page_path, tmp_path)
    assert page.locator("img").count() == len(overlap_audit.shared_identities)
    assert "agespan forget" in page.inner_text("body")


def test_audit_page_escapes_markup_in_names(overlap_audit, browser, tmp_path):
    page = open_standalone_page(browser, overlap_audit.page_path, tmp_path)
    assert MARKUP_NAME in page.inner_text("body")
    assert page.locator("b").count() == 0
