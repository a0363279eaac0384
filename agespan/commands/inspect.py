"""`agespan inspect`: list what a build would read and skip."""

import os

from agespan.common.storage.paths import PathLikeOrUrl
from agespan.config.recipe import Overrides, load_recipe
from agespan.manifests.readers.collection import read_collection
from agespan.manifests.readers.inspection import InspectResult, inspect_collection


def inspect(
    photos: PathLikeOrUrl,
    *,
    recipe: str | os.PathLike[str] = "paper",
    overrides: Overrides | None = None,
    deep: bool = False,
) -> InspectResult:
    """List a photo collection and check its files, without loading a model.

    Args:
        photos: The directory, table or RecordIO file of the photo collection.
        recipe: A preset's name, or a YAML file. Its `photos` section and its seed apply.
        overrides: Recipe values by dotted key, such as `{"photos.min_photos": 3}`.
        deep: Decode every photo. By default only headers are read.

    Returns:
        The detected layout, each photo with its identity and age, and each skipped file with its reason.

    Raises:
        InputError: The collection or the recipe cannot be read, or the layout is ambiguous.
    """
    loaded_recipe = load_recipe(recipe, overrides)
    collection = read_collection(photos, loaded_recipe.photos, loaded_recipe.seed)
    return inspect_collection(collection, decode=deep)
