"""The README.md of a dataset and of an export, which state the data's provenance and terms."""

import logging
from collections.abc import Sequence
from typing import Any

import yaml

from agespan.common.hashing import compute_sha256
from agespan.common.storage.files import write_bytes, write_json
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.manifests.dataset import Dataset
from agespan.manifests.formats.export_results import ExportSummary
from agespan.manifests.schema import DatasetInfo
from agespan.reports.croissant import create_croissant_metadata
from agespan.reports.limitations import DEMO_DATA_NOTICE
from agespan.reports.rendering import render_template, write_template
from agespan.reports.tables import Table
from agespan.synth.backends.registry import get_backend_spec

log = logging.getLogger(__name__)

_PERSONAL_DATA_NOTICE = (
    "The generated faces depict real people, at synthetic ages. They are personal data, and the terms of the source "
    "photos apply to them."
)
_OMITTED_RECIPE_KEYS = ("cluster", "editor", "finetune", "workers")


def write_dataset_card(
    dataset: Dataset, info: DatasetInfo, counts: str, tables: Sequence[Table], warnings: Sequence[str]
) -> None:
    """Write the dataset's README.md and croissant.json. `counts` is a sentence that gives its size."""
    card = render_template("card.md", **_get_provenance_values(info), counts=counts, tables=tables, warnings=warnings)
    _write_card_unless_edited(dataset, card.encode())
    write_json(dataset.root / "croissant.json", create_croissant_metadata(info, counts, _get_notice(info)))


def write_export_card(path: StoragePath, info: DatasetInfo, export: ExportSummary, files_description: str) -> None:
    write_template(path, "export.md", **_get_provenance_values(info), export=export, files=files_description)


def _write_card_unless_edited(dataset: Dataset, card: bytes) -> None:
    """Keep a card that the user has extended for publication. agespan 0.1.0 stored no hash, so its card is replaced."""
    card_path = dataset.root / "README.md"
    hashes_path = dataset.private_directory / "card-hashes.txt"
    existing_card = read_if_present(card_path)
    stored_hashes = read_if_present(hashes_path)
    existing_hash = compute_sha256(existing_card or b"")
    if existing_card and stored_hashes and existing_hash not in stored_hashes.decode().split():
        log.warning("%s was edited, so it is not updated. Delete it to have it written again.", card_path)
        return
    # Both hashes are stored, in case the process is killed before the card is written.
    write_bytes(hashes_path, f"{existing_hash} {compute_sha256(card)}".encode())
    write_bytes(card_path, card)


def _get_notice(info: DatasetInfo) -> str:
    """Return the statement of whom the images depict."""
    if info.drawn:
        return DEMO_DATA_NOTICE
    backend_notice = get_backend_spec(info.recipe["engine"]).get_dataset_notice(info.recipe)
    return f"{_PERSONAL_DATA_NOTICE} {backend_notice}" if backend_notice else _PERSONAL_DATA_NOTICE


def _get_provenance_values(info: DatasetInfo) -> dict[str, Any]:
    """Return the template values that both cards use."""
    recipe = {key: value for key, value in info.recipe.items() if key not in _OMITTED_RECIPE_KEYS}
    return {
        "info": info,
        "notice": _get_notice(info),
        "recipe": yaml.safe_dump(recipe, sort_keys=False, default_flow_style=None, width=110),
    }
