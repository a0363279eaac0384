"""The output directory of `agespan audit --out`."""

from collections.abc import Callable, Sequence

from agespan.common.errors import InputError
from agespan.common.storage.output_guard import OutputGuard
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath, is_subpath, resolve_path
from agespan.config.arguments import get_recipe_arguments
from agespan.config.recipe import Overrides
from agespan.manifests.dataset import Dataset

_PAGE_NAME = "audit.html"


class AuditDirectory:
    """Holds the audit page. Without `overwrite`, only the command line that wrote the page may replace it."""

    def __init__(
        self,
        root: StoragePath,
        dataset: Dataset,
        *,
        deep: bool,
        against: Sequence[PathLikeOrUrl],
        recipe: PathLikeOrUrl | None,
        overrides: Overrides | None,
        overwrite: bool,
    ) -> None:
        """Raise InputError if `root` is inside `dataset`, or holds a page that this command line may not replace."""
        self._page_path = root / _PAGE_NAME
        if is_subpath(self._page_path, dataset.root):
            raise InputError(
                f"The page may show real photos, and would be shared with {dataset.root}. Choose another --out."
            )
        arguments = {"dataset": dataset.root, **get_recipe_arguments(recipe, overrides)}
        additions: list[str | StoragePath] = [resolve_path(location) for location in against]
        if deep:
            additions.append("--deep")
        self._guard = OutputGuard(root, "audit", arguments, additions=additions, overwrite=overwrite)
        self._guard.check_conflicts([_PAGE_NAME] if self._page_path.exists() else [], self._has_audit_page)

    def write_page(self, write_file: Callable[[StoragePath], None]) -> StoragePath:
        """Call `write_file` with the path of the page, record the command line, and return that path."""
        self._guard.write_record()
        write_file(self._page_path)
        self._guard.write_record([_PAGE_NAME])
        return self._page_path

    def _has_audit_page(self) -> bool:
        return b"<title>agespan audit: " in self._page_path.read_bytes()
