"""`agespan compare`: pilot several recipes on the same few identities and seeds."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from agespan.common.storage.files import resolve_output_directory, write_json
from agespan.common.storage.lease import acquire_lease
from agespan.common.storage.listing import list_visible_names
from agespan.common.storage.output_guard import OutputGuard, check_no_foreign_files
from agespan.common.storage.paths import PathLikeOrUrl, resolve_path
from agespan.config.arguments import get_recipe_arguments
from agespan.config.recipe import Overrides
from agespan.config.variants import load_variants
from agespan.reports import comparison
from agespan.reports.build_report import write_build_report
from agespan.reports.pages import write_comparison_page
from agespan.reports.summary import list_model_bias_notes
from agespan.synth.driver.pilot import PilotStudy
from agespan.synth.results import CompareResult

log = logging.getLogger(__name__)

_PAGE_NAME = "report.html"
_JSON_NAME = "compare.json"


def compare(
    photos: PathLikeOrUrl,
    out: PathLikeOrUrl,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    variants: str | os.PathLike[str] | None = None,
    recipe: str | os.PathLike[str] = "paper",
    overrides: Overrides | None = None,
    overwrite: bool = False,
) -> CompareResult:
    """Build each variant of a recipe under `out/variants`, and compare them in `out/private/report.html`.

    Args:
        photos: The directory, table or RecordIO file of the photo collection.
        out: The output directory or URL.
        vary: The values to try for each dotted recipe key.
        variants: A bundled set of variants, such as `losses`, or a YAML file of them.
        recipe: The preset or YAML file that the variants modify.
        overrides: Recipe values by dotted key, such as `{"photos.people": 4}`.
        overwrite: Replace the results of a different command line.

    Returns:
        The report's path, the names of the identities, and each variant's metrics.

    Raises:
        InputError: The photos, a variant, a model or `out` cannot be used.
        WorkError: A build stopped. Finished work is kept.
    """
    output_directory = resolve_output_directory(out)
    private_directory = output_directory / "private"
    loaded_variants = load_variants(recipe, overrides, vary or {}, variants)
    if not (overwrite or (output_directory / "variants").is_dir()):
        check_no_foreign_files(output_directory, {"private"})
    study = PilotStudy(photos, loaded_variants, output_directory / "variants", overwrite=overwrite)
    arguments = {"photos": resolve_path(photos), **get_recipe_arguments(recipe, overrides)}
    guard = OutputGuard(
        private_directory, "compare", arguments, additions=study.datasets_by_variant, overwrite=overwrite
    )
    if not study.includes_stored_variants(private_directory / _JSON_NAME):
        guard.check_conflicts(list_visible_names(private_directory) & {_PAGE_NAME, _JSON_NAME}, lambda: False)
    study.check_models()

    with acquire_lease(output_directory):
        summaries = []
        for number, variant in enumerate(loaded_variants, 1):
            log.info("Variant %d of %d: %s", number, len(loaded_variants), variant.name)
            build_result, job_records = study.build_variant(variant, write_build_report)
            summaries.append(comparison.summarize_variant(variant, build_result, job_records))
        datasets = list(study.datasets_by_variant.values())
        notes = list(study.notes)
        for dataset in datasets:
            notes += [f"In at least one variant: {note}" for note in list_model_bias_notes(dataset.read_info())]
        result: CompareResult = {
            "report": str(private_directory / _PAGE_NAME),
            "people": study.read_identity_names(),
            "variants": summaries,
            "notes": list(dict.fromkeys(notes)),
        }
        guard.write_record()
        write_comparison_page(private_directory / _PAGE_NAME, result, datasets)
        write_json(private_directory / _JSON_NAME, result)
        guard.write_record([_PAGE_NAME, _JSON_NAME])
    return result
