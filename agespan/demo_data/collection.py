"""The photo collection of `agespan demo`."""

from agespan.common.errors import InputError
from agespan.common.signals import create_temporary_directory
from agespan.common.storage.files import write_bytes
from agespan.common.storage.listing import ListingCache
from agespan.common.storage.output_guard import OutputConflictError
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.demo_data.faces import write_photos
from agespan.manifests.readers.layouts.base import has_image_suffix

_IDENTITY_COUNT = 24  # It gives six test identities, the fewest whose galleries can measure an FMR of 1%.
_PHOTOS_PER_IDENTITY = 8
_COMPLETION_MARKER_NAME = ".drawn"


def write_demo_collection(directory: StoragePath, *, overwrite: bool) -> None:
    """Write the demo's drawings to `directory`.

    Raise InputError if it holds any other image, because the demo's shareable report shows its source photos.
    """
    existing_files = set(ListingCache().list_files(directory)) if directory.is_dir() else set()
    drawings = _render_drawings()
    if foreign_files := [parts for parts in existing_files - drawings.keys() if has_image_suffix(parts)]:
        raise InputError(
            f"{directory.joinpath(*min(foreign_files))} is not one of the demo's drawings. Choose another --out, or "
            "use 'agespan run' for your own photos."
        )
    marker_path = directory / _COMPLETION_MARKER_NAME
    if marker_path.exists():
        return
    pending_files = {parts for parts, jpeg in drawings.items() if read_if_present(directory.joinpath(*parts)) != jpeg}
    modified_files = pending_files & existing_files
    if modified_files and not overwrite:
        raise OutputConflictError(f"{directory.joinpath(*min(modified_files))} is not the demo's drawing")
    for parts in sorted(pending_files):
        write_bytes(directory.joinpath(*parts), drawings[parts])
    write_bytes(marker_path, b"")


def _render_drawings() -> dict[tuple[str, ...], bytes]:
    """Return each drawing as a JPEG, by the parts of its relative path."""
    with create_temporary_directory("agespan-drawings-") as directory:
        write_photos(directory, _IDENTITY_COUNT, _PHOTOS_PER_IDENTITY, seed=0)
        return {parts: directory.joinpath(*parts).read_bytes() for parts in ListingCache().list_files(directory)}
