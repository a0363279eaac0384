"""The LoRA adapters that `personalize.save_adapters` keeps in a dataset's private directory."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agespan.common.hashing import compute_sha256
from agespan.common.storage.files import write_bytes, write_json
from agespan.common.storage.listing import list_visible_names
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.manifests.dataset import Dataset

ADAPTER_DIRECTORY_NAME = "adapters"


@dataclass(frozen=True)
class AdapterFile:
    """The safetensors file of one identity, and a JSON record beside it with its hash and its job's fingerprint."""

    dataset: Dataset
    identity: int

    @property
    def path(self) -> StoragePath:
        return self.dataset.private_directory / ADAPTER_DIRECTORY_NAME / f"{self.identity:06d}.safetensors"

    def read_fingerprint(self) -> str | None:
        """Return the fingerprint of the job that trained the adapter, or None if it has no valid record."""
        return self._read_record().get("fingerprint")

    def read_content(self, fingerprint: str | None) -> bytes | None:
        """Return the file's content, or None if it is missing, corrupt or from a job without `fingerprint`."""
        record = self._read_record()
        if not record or record.get("fingerprint") != fingerprint:
            return None
        content = read_if_present(self.path)
        return content if content and compute_sha256(content) == record.get("sha256") else None

    def write_content(self, fingerprint: str, content: bytes) -> None:
        write_bytes(self.path, content)
        write_json(self._record_path, {"fingerprint": fingerprint, "sha256": compute_sha256(content)})

    def remove_files(self) -> None:
        self.path.unlink(missing_ok=True)
        self._record_path.unlink(missing_ok=True)

    def _read_record(self) -> dict[str, Any]:
        """A missing or corrupt record reads as empty, so that the identity trains again."""
        content = read_if_present(self._record_path) or b""
        with suppress(ValueError, TypeError):
            return dict(json.loads(content))
        return {}

    @property
    def _record_path(self) -> StoragePath:
        return self.path.parent / f"{self.identity:06d}.json"


def list_adapter_files(dataset: Dataset) -> list[AdapterFile]:
    """Return the adapters in `dataset`, whether or not they are valid, in order of identity."""
    names = list_visible_names(dataset.private_directory / ADAPTER_DIRECTORY_NAME)
    stems = [name.removesuffix(".safetensors") for name in sorted(names)]
    return [AdapterFile(dataset, int(stem)) for stem in stems if stem.isdecimal()]
