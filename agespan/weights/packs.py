"""Download model packs. insightface's downloader has no timeout, retries or checksum, and is not atomic."""

import shutil
import zipfile
from pathlib import Path

import filelock
from huggingface_hub.file_download import http_get

from agespan.weights import checksums
from agespan.weights.retries import retry_transfer


def download_pack(origin: str, directory: Path) -> None:
    """Create `directory` with the verified files of the pack `origin`, unless another process has."""
    staging_directory = directory.with_name(f".{directory.name}.partial")
    # A node's workers start concurrently.
    with filelock.FileLock(directory.with_name(f".{directory.name}.lock")):
        if directory.exists():
            return
        shutil.rmtree(staging_directory, ignore_errors=True)  # A killed process leaves it behind.
        try:
            extracted_directory = staging_directory / directory.name
            extracted_directory.mkdir(parents=True)
            archive_path = staging_directory / f"{directory.name}.zip"
            retry_transfer(lambda: _download_archive(archive_path))
            with zipfile.ZipFile(archive_path) as archive:
                archive.extractall(extracted_directory)
            digests = _verify_members(origin, extracted_directory)
            extracted_directory.rename(directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    for relative_path, digest in digests.items():
        checksums.record_sha256(directory / relative_path, digest)


def _download_archive(path: Path) -> None:
    from insightface.utils.storage import model_zoo_download_url  # insightface is slow to import.

    with path.open("wb") as file:
        http_get(model_zoo_download_url(path.name), file, displayed_filename=path.name)


def _verify_members(origin: str, directory: Path) -> dict[Path, str]:
    """Verify the pinned files of the pack `origin`, and return their SHA-256 by path relative to `directory`."""
    digests = {}
    for file_name, digest in checksums.EXPECTED_SHA256.get(origin, {}).items():
        path = next(directory.rglob(file_name), None)
        if path is None:
            raise checksums.ChecksumError(f"the archive has no {file_name}")
        checksums.verify_sha256(origin, file_name, path)
        digests[path.relative_to(directory)] = digest
    return digests
