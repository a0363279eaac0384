"""Export a dataset as image directories, RecordIO, an insightface verification set or Hugging Face Parquet files."""

import json
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from agespan.common.grouping import group_by
from agespan.common.storage.files import open_atomic, write_bytes
from agespan.common.storage.listing import ListingCache
from agespan.common.storage.paths import StoragePath, map_concurrently
from agespan.manifests.age_groups import AGE_RANGES, RECONSTRUCTION
from agespan.manifests.dataset import Dataset, write_parquet_rows
from agespan.manifests.formats.export_pairs import sample_verification_pairs
from agespan.manifests.formats.export_results import ExportCounts
from agespan.manifests.formats.recordio import write_recordio
from agespan.manifests.schema import MANIFEST_SCHEMA, SPLITS, ManifestRow

CARD_FILE_NAME = "README.md"
EXPORT_GROUPS = (*AGE_RANGES, RECONSTRUCTION)

_MAX_NAME_LENGTH = 60
_PICKLE_PROTOCOL = 4
_IMAGES_PER_ROW_GROUP = 100
_HUGGINGFACE_IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})

_ANY_SPLIT = "|".join(SPLITS)
_IMAGE_PATH_REGEX = rf"(?:{_ANY_SPLIT})/(\d{{6,}})[^/]*/\1_[a-z0-9]+_\d{{3,}}\.jpg"
_PARQUET_PATH_REGEX = rf"data/(?:{_ANY_SPLIT})-\d{{6}}\.parquet"
_DATA_PATH_PATTERN = re.compile(f"{_IMAGE_PATH_REGEX}|{_PARQUET_PATH_REGEX}")

_RowsByShardGroup = Mapping[str, list[ManifestRow]]


class ExportedImage(NamedTuple):
    """A manifest row and its aligned crop."""

    row: ManifestRow
    jpeg: bytes


@dataclass(frozen=True)
class ExportSelection:
    """The rows of `dataset` to export, and the options that affect the exported files."""

    dataset: Dataset
    rows_by_shard_group: _RowsByShardGroup
    include_real: bool
    names_by_identity: Mapping[int, str]
    """Empty unless the user requested names."""
    seed: int

    def iter_rows(self) -> Iterator[ManifestRow]:
        for rows in self.rows_by_shard_group.values():
            yield from rows

    def iter_shard_group_images(self) -> Iterator[tuple[str, list[ExportedImage]]]:
        """Yield the name of each shard group with its selected images, sorted by key."""
        for shard_group_name, rows in self.rows_by_shard_group.items():
            images = [ExportedImage(row, jpeg) for row, jpeg in self.dataset.iter_images(rows)]
            yield shard_group_name, sorted(images, key=lambda image: image.row.key)

    def get_name_field(self, identity: int) -> dict[str, str]:
        """Return `{"name": ...}` for `identity`, or an empty dictionary if names are not exported."""
        return {"name": self.names_by_identity[identity]} if self.names_by_identity else {}


def filter_by_age_groups(
    rows_by_shard_group: _RowsByShardGroup, age_groups: Sequence[str]
) -> dict[str, list[ManifestRow]]:
    """Keep the real photos and the generated images of `age_groups`. Omit shard groups that become empty."""
    selected_rows = {
        name: [row for row in rows if row.kind == "real" or row.group in age_groups]
        for name, rows in rows_by_shard_group.items()
    }
    return {name: rows for name, rows in selected_rows.items() if rows}


def list_age_groups(rows_by_shard_group: _RowsByShardGroup) -> list[str]:
    """Return the age groups that have a generated image, in the order of `EXPORT_GROUPS`."""
    present_groups = {row.group for rows in rows_by_shard_group.values() for row in rows if row.kind != "real"}
    return [group for group in EXPORT_GROUPS if group in present_groups]


def _write_image_directories(selection: ExportSelection, output_directory: StoragePath) -> ExportCounts:
    """Write one directory per identity, and `labels.csv`, which agespan can read as a photo table.

    In the table, names occur only inside paths, so that a spreadsheet cannot evaluate one as a formula.
    """

    def write_image(image: ExportedImage) -> None:
        write_bytes(output_directory / _get_image_path(selection, image.row), image.jpeg, durable=False)

    labels = []
    for _, images in selection.iter_shard_group_images():
        list(map_concurrently(write_image, images, output_directory))
        labels += [
            {
                "path": _get_image_path(selection, row),
                "identity": row.identity,
                "age": row.age,
                "split": row.split,
                "kind": row.kind,
                "group": row.group,
            }
            for row, _ in images
        ]
    with open_atomic(output_directory / "labels.csv") as file:
        pyarrow.csv.write_csv(pa.Table.from_pylist(labels), file)
    return {"people": len({label["identity"] for label in labels}), "images": len(labels)}


def _get_image_path(selection: ExportSelection, row: ManifestRow) -> str:
    """Return `SPLIT/NUMBER/KEY.jpg`, with `_NAME` after the identity's number if names are exported.

    The number keeps directories distinct when names differ only in case or in the characters that are replaced.
    """
    name = selection.names_by_identity.get(row.identity, "")
    safe_name = re.sub(r"[^\w-]+", "_", name)[:_MAX_NAME_LENGTH].strip("_")
    name_suffix = f"_{safe_name}" if safe_name else ""
    return f"{row.split}/{row.identity:06d}{name_suffix}/{row.key}.jpg"


def _list_image_paths(selection: ExportSelection) -> list[str]:
    return [_get_image_path(selection, row) for row in selection.iter_rows()]


def _write_recordio_files(selection: ExportSelection, output_directory: StoragePath) -> ExportCounts:
    """Write a training set for arcface_torch, and `classes.json`, which has the identity of each class label."""
    image_counts: dict[int, int] = {}  # By identity, in the order of the class labels.

    def iter_identity_images() -> Iterator[list[bytes]]:
        for _, images in selection.iter_shard_group_images():
            for identity, identity_images in group_by(images, lambda image: image.row.identity).items():
                image_counts[identity] = len(identity_images)
                yield [image.jpeg for image in identity_images]

    with (
        open_atomic(output_directory / "train.idx") as index_file,
        open_atomic(output_directory / "train.rec") as record_file,
    ):
        write_recordio(record_file, index_file, iter_identity_images())
    write_bytes(output_directory / "property", f"{len(image_counts)},112,112".encode())
    classes = [{"identity": identity, **selection.get_name_field(identity)} for identity in image_counts]
    write_bytes(output_directory / "classes.json", json.dumps(classes).encode())
    return {"people": len(image_counts), "images": sum(image_counts.values())}


def _write_verification_set(selection: ExportSelection, output_directory: StoragePath) -> ExportCounts:
    """Write cross-age pairs as `pairs.bin`, and their manifest keys as `pairs.json`."""
    pairs = sample_verification_pairs(list(selection.iter_rows()), selection.seed, include_real=selection.include_real)
    rows = [row for pair in pairs for row in pair]
    jpegs_by_key = {row.key: jpeg for row, jpeg in selection.dataset.iter_images(set(rows))}
    encoded_images = [jpegs_by_key[row.key] for row in rows]
    labels = [pair.is_genuine for pair in pairs]
    write_bytes(output_directory / "pairs.bin", pickle.dumps((encoded_images, labels), _PICKLE_PROTOCOL))
    key_pairs = [[pair.reference.key, pair.probe.key] for pair in pairs]
    write_bytes(output_directory / "pairs.json", json.dumps(key_pairs).encode())
    return {"people": len({row.identity for row in rows}), "images": len(jpegs_by_key), "pairs": len(pairs)}


def _write_huggingface_files(selection: ExportSelection, output_directory: StoragePath) -> ExportCounts:
    """Write one Parquet file per shard group, with each crop, its portrait and its manifest columns."""
    schema = _make_huggingface_schema(include_names=bool(selection.names_by_identity))
    identities = set[int]()
    image_count = 0
    for shard_group_name, images in selection.iter_shard_group_images():
        generated_rows = [row for row, _ in images if row.kind != "real"]
        portraits = selection.dataset.iter_images(generated_rows, full_size=True)
        portraits_by_key = {row.key: {"bytes": jpeg} for row, jpeg in portraits}
        records = (
            {
                "image": {"bytes": jpeg},
                "portrait": portraits_by_key.get(row.key),
                **vars(row),
                **selection.get_name_field(row.identity),
            }
            for row, jpeg in images
        )
        path = output_directory / _get_parquet_path(shard_group_name)
        write_parquet_rows(path, records, schema, batch_size=_IMAGES_PER_ROW_GROUP)
        identities.update(row.identity for row, _ in images)
        image_count += len(images)
    return {"people": len(identities), "images": image_count}


def _make_huggingface_schema(*, include_names: bool) -> pa.Schema:
    """Return a schema whose metadata declares the image columns to the `datasets` library."""
    fields = [pa.field("image", _HUGGINGFACE_IMAGE_TYPE), pa.field("portrait", _HUGGINGFACE_IMAGE_TYPE)]
    fields += [field for field in MANIFEST_SCHEMA if field.name not in ("shard", "reason")]
    if include_names:
        fields.append(pa.field("name", pa.string()))
    metadata = {"info": {"features": {"image": {"_type": "Image"}, "portrait": {"_type": "Image"}}}}
    return pa.schema(fields, {"huggingface": json.dumps(metadata)})


def _get_parquet_path(shard_group_name: str) -> str:
    return f"data/{shard_group_name}.parquet"


def _list_parquet_paths(selection: ExportSelection) -> list[str]:
    return [_get_parquet_path(name) for name in selection.rows_by_shard_group]


@dataclass(frozen=True)
class ExportFormat:
    """One value of `agespan export --to`."""

    write_files: Callable[[ExportSelection, StoragePath], ExportCounts]
    """Writes the selection to a directory, and returns the counts for the command's JSON result."""
    default_splits: tuple[str, ...]
    files_description: str
    """Markdown for the dataset card."""
    fixed_file_names: tuple[str, ...] = ()
    list_data_paths: Callable[[ExportSelection], Iterable[str]] = lambda _: ()
    """Returns the relative paths that depend on the selection. `_DATA_PATH_PATTERN` must match them."""

    def list_files(self, selection: ExportSelection) -> set[str]:
        """Return the relative paths that `write_files` creates."""
        return {*self.fixed_file_names, *self.list_data_paths(selection)}


FORMATS = {
    "folders": ExportFormat(
        write_files=_write_image_directories,
        default_splits=SPLITS,
        files_description="`SPLIT/PERSON/KEY.jpg`, and `labels.csv` with each one's age",
        fixed_file_names=("labels.csv",),
        list_data_paths=_list_image_paths,
    ),
    "recordio": ExportFormat(
        write_files=_write_recordio_files,
        default_splits=("train",),
        files_description=(
            "`train.rec`, `train.idx` and `property` for arcface_torch; `classes.json` has who each class is"
        ),
        fixed_file_names=("train.rec", "train.idx", "property", "classes.json"),
    ),
    "bin": ExportFormat(
        write_files=_write_verification_set,
        default_splits=("test",),
        files_description="`pairs.bin`, an insightface pack of cross-age pairs; `pairs.json` has their keys",
        fixed_file_names=("pairs.bin", "pairs.json"),
    ),
    "huggingface": ExportFormat(
        write_files=_write_huggingface_files,
        default_splits=SPLITS,
        files_description="`data/*.parquet`, for `datasets.load_dataset`",
        list_data_paths=_list_parquet_paths,
    ),
}


def list_export_files(directory: StoragePath, format_names: Iterable[str]) -> set[str]:
    """Return the relative paths in `directory` that an export in one of `format_names` could have written."""
    fixed_names = {CARD_FILE_NAME}
    for format_name in format_names:
        fixed_names.update(FORMATS[format_name].fixed_file_names)
    paths = ("/".join(parts) for parts in ListingCache().list_files(directory))
    return {path for path in paths if path in fixed_names or _DATA_PATH_PATTERN.fullmatch(path)}
