"""The audit of a dataset's files, on copies of one built dataset."""

import base64
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import agespan
from agespan.common.hashing import compute_file_sha256
from agespan.manifests.audit import shards as shard_audit
from agespan.manifests.audit.files import audit_dataset_files
from agespan.manifests.dataset import Dataset, write_parquet_rows
from agespan.manifests.schema import FORMAT_VERSION, MANIFEST_SCHEMA
from agespan.manifests.shards import read_shard, write_shard
from tests.support.common import REPOSITORY_ROOT, run_cli
from tests.support.corruption import iter_bit_flips

SHARD_NAME = "shards/train-000000.tar"


def update_info(root, **changes):
    dataset = Dataset(root)
    dataset.write_info(dataset.read_info().model_copy(update=changes))


def rewrite_shard(root, transform_samples):
    """Also update the recorded hash, so that only parsing the shard can detect the change."""
    samples = list(read_shard(root / SHARD_NAME))
    shard_info = write_shard(root / SHARD_NAME, transform_samples(samples))
    update_info(root, shards={**Dataset(root).read_info().shards, SHARD_NAME: shard_info})


def rewrite_manifest(root, transform_rows):
    """Also update the recorded hash, so that only parsing the manifest can detect the change."""
    dataset = Dataset(root)
    records = [vars(row) for row in transform_rows(dataset.read_rows())]
    write_parquet_rows(dataset.manifest_path, records, MANIFEST_SCHEMA)
    update_info(root, manifest_sha256=compute_file_sha256(dataset.manifest_path))


def replace_sample_files(root, **new_files):
    rewrite_shard(root, lambda samples: [(key, files | new_files) for key, files in samples])


def flip_shard_bit(root):
    content = bytearray((root / SHARD_NAME).read_bytes())
    content[900] ^= 1
    (root / SHARD_NAME).write_bytes(content)


def truncate_shard(root):
    path = root / SHARD_NAME
    path.write_bytes(path.read_bytes()[:1000])


def copy_source_hash_to_gallery(rows):
    source_row = next(row for row in rows if row.role == "source")
    return [replace(row, sha256=source_row.sha256) if row.role == "gallery" else row for row in rows]


def change_first_split(rows):
    other_split = "test" if rows[0].split == "train" else "train"
    return [replace(rows[0], split=other_split), *rows[1:]]


def remove_private_files(root):
    shutil.rmtree(root / "real")
    shutil.rmtree(root / "private")


@pytest.fixture
def parsed_shard_paths(monkeypatch):
    """The paths of the shards that the audit has parsed so far."""
    paths = []

    def record_and_read_shard(path):
        paths.append(path)
        return read_shard(path)

    monkeypatch.setattr(shard_audit, "read_shard", record_and_read_shard)
    return paths


CORRUPTIONS_BY_MESSAGE = {
    "Shards are missing: portraits/test": lambda root: (root / "portraits/test-000000.tar").unlink(),
    "Shards are missing: real/test": lambda root: (root / "real/test-000000.tar").unlink(),
    "not part of the dataset": lambda root: shutil.copy(root / SHARD_NAME, root / "shards/train-000007.tar"),
    "differs from its size or hash": flip_shard_bit,
    "cannot be read to its end": truncate_shard,
    "lacks samples": lambda root: rewrite_shard(root, lambda samples: samples[1:]),
    "samples, dataset.json says": lambda root: rewrite_shard(root, lambda samples: [samples[0], *samples]),
    "does not list for it": lambda root: rewrite_shard(root, lambda samples: [*samples, ("extra", samples[0][1])]),
    "Images in": lambda root: replace_sample_files(root, jpg=b"x"),
    "Labels in": lambda root: replace_sample_files(root, cls=b"99"),
    "appear twice": lambda root: rewrite_manifest(root, lambda rows: [rows[0], *rows]),
    "would misread": lambda root: rewrite_manifest(root, lambda rows: [replace(rows[0], key="J.Smith"), *rows[1:]]),
    "more than one split": lambda root: rewrite_manifest(root, change_first_split),
    "also trained on": lambda root: rewrite_manifest(root, copy_source_hash_to_gallery),
    "differs from its hash": lambda root: update_info(root, manifest_sha256="0"),
    "manifest.parquet cannot be read": lambda root: (root / "manifest.parquet").write_text("x"),
    "unfinished": lambda root: update_info(root, complete=False),
}


@pytest.mark.parametrize("expected_message", CORRUPTIONS_BY_MESSAGE)
def test_corruption_is_reported_with_its_fix(dataset, expected_message):
    CORRUPTIONS_BY_MESSAGE[expected_message](dataset)
    result = agespan.audit(dataset)
    assert not result["ok"]
    assert any(expected_message in finding["message"] for finding in result["findings"]), result
    page = (dataset / "private/audit.html").read_text().replace("&#39;", "'")
    assert all(finding["remedy"] in page for finding in result["findings"])


def test_any_flipped_manifest_bit_is_reported(dataset):
    for _ in iter_bit_flips(dataset / "manifest.parquet", 60):
        assert audit_dataset_files(Dataset(dataset))


def test_shareable_files_pass_the_audit(dataset):
    remove_private_files(dataset)
    assert agespan.audit(dataset) == {"ok": True, "findings": [], "report": None}


def test_shareable_files_contain_no_photo_name_or_path(dataset, photos, finished_run):
    run_directory, _ = finished_run
    real_crops = [files["jpg"] for shard_path in dataset.glob("real/*") for _, files in read_shard(shard_path)]
    base64_crops = [base64.b64encode(crop) for crop in real_crops]
    local_paths = [bytes(photos), bytes(run_directory.parent), bytes(REPOSITORY_ROOT)]
    remove_private_files(dataset)
    agespan.audit(dataset)  # Any file that it writes must be shareable too.

    shareable_paths = [path for path in (*dataset.rglob("*"), *run_directory.glob("finetune/*")) if path.is_file()]
    content = b"".join(path.read_bytes() for path in shareable_paths)
    content += repr(Dataset(dataset).read_rows()).encode()  # The manifest is compressed.
    for secret in (b"Secret", *local_paths, *real_crops, *base64_crops):
        assert secret not in content


def test_valid_dataset_exits_with_status_0(dataset):
    assert run_cli("audit", dataset).returncode == 0


def test_corrupt_dataset_exits_with_status_1(dataset):
    flip_shard_bit(dataset)
    process = run_cli("audit", dataset, "--json")
    assert process.returncode == 1
    assert json.loads(process.stdout)["ok"] is False


def test_directory_without_dataset_exits_with_status_2(tmp_path):
    assert run_cli("audit", tmp_path).returncode == 2


def test_newer_format_version_is_rejected(dataset):
    update_info(dataset, format_version=FORMAT_VERSION + 1)
    with pytest.raises(agespan.InputError, match="newer format"):
        agespan.audit(dataset)


def test_audit_imports_neither_torch_nor_ray(dataset):
    code = f"import agespan.cli, sys; agespan.audit({str(dataset)!r}); print({{'torch', 'ray'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_intact_shards_of_sealed_dataset_are_not_parsed(dataset, parsed_shard_paths):
    assert agespan.audit(dataset)["findings"] == []
    assert parsed_shard_paths == []


def test_only_the_corrupt_shard_is_parsed(dataset, parsed_shard_paths):
    flip_shard_bit(dataset)
    assert not agespan.audit(dataset)["ok"]
    assert parsed_shard_paths == [dataset / SHARD_NAME]
