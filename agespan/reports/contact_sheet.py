"""A contact sheet: a row of thumbnails for each identity, and a column for each target age."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from agespan.manifests.dataset import Dataset
from agespan.manifests.images import encode_jpeg
from agespan.manifests.schema import SPLITS, ManifestRow

_MAX_IDENTITY_COUNT = 24
_THUMBNAIL_SIZE = 160


@dataclass(frozen=True)
class ContactSheetCell:
    """A JPEG data URL, or None for a rejected image, with its caption."""

    image: str | None
    caption: str


class ContactSheetRow(NamedTuple):
    """One identity's cell in each column."""

    label: str
    split: str
    cells: list[ContactSheetCell]


@dataclass(frozen=True)
class ContactSheet:
    """The rows of the first few of `total_identity_count` identities."""

    columns: list[str]
    identity_rows: list[ContactSheetRow]
    total_identity_count: int


def create_contact_sheet(
    dataset: Dataset, rows: Sequence[ManifestRow], *, include_photos: bool, names: Mapping[int, str] = {}
) -> ContactSheet:
    """Show test identities first, and in each cell the first kept image rather than the best one.

    `include_photos` adds a column of real photos. Identities without an entry in `names` are shown by number.
    """
    splits_by_identity = {row.identity: row.split for row in rows}
    identities = sorted(splits_by_identity)
    identities.sort(key=lambda identity: -SPLITS.index(splits_by_identity[identity]))
    shown_identities = identities[:_MAX_IDENTITY_COUNT]

    shown_identity_set = set(shown_identities)
    candidate_rows = [row for row in rows if row.identity in shown_identity_set and (row.group or include_photos)]
    rows_by_cell: dict[tuple[int, str], ManifestRow] = {}
    for row in sorted(candidate_rows, key=lambda row: (bool(row.reason), row.key)):
        column = row.target.label if row.group else "photo"
        rows_by_cell.setdefault((row.identity, column), row)
    thumbnails_by_key = {
        row.key: _encode_thumbnail(row, jpeg)
        for row, jpeg in dataset.iter_images(rows_by_cell.values(), full_size=True)
    }
    ranks_by_column = {column: (row.kind != "real", row.target_age or 0) for (_, column), row in rows_by_cell.items()}
    columns = sorted(ranks_by_column, key=lambda column: ranks_by_column[column])

    sheet_rows = []
    for identity in shown_identities:
        cells = [_create_cell(rows_by_cell.get((identity, column)), thumbnails_by_key) for column in columns]
        sheet_rows.append(
            ContactSheetRow(names.get(identity, f"Identity {identity}"), splits_by_identity[identity], cells)
        )
    return ContactSheet(columns, sheet_rows, len(identities))


def _create_cell(row: ManifestRow | None, thumbnails_by_key: Mapping[str, str]) -> ContactSheetCell:
    """`row` is None for a target that an extension added, if the identity's job failed."""
    if row is None:
        return ContactSheetCell(None, "not generated")
    return ContactSheetCell(thumbnails_by_key.get(row.key), row.reason or f"estimated {row.measured_age:.0f}")


def to_jpeg_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _encode_thumbnail(row: ManifestRow, jpeg: bytes) -> str:
    """Return the image of `row` as a data URL, reduced to the thumbnail size if it is larger."""
    image = Image.open(io.BytesIO(jpeg))
    if image.width > _THUMBNAIL_SIZE:
        pixels = np.asarray(image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)))
        jpeg = encode_jpeg(pixels, synthetic=row.kind != "real")
    return to_jpeg_data_url(jpeg)
