"""`agespan train-editor`: train the CUSP editing network on faces of known age."""

from agespan.common.storage.files import resolve_output_directory
from agespan.common.storage.paths import PathLikeOrUrl
from agespan.config.recipe import Overrides
from agespan.evaluation.sources import FaceSource, check_model_specified, load_source_recipe
from agespan.synth.backends.editing.cusp.results import TrainEditorResult
from agespan.synth.backends.editing.cusp.training_run import TRAINING_MODEL_ROLES, EditorTrainingRun


def train_editor(
    source: PathLikeOrUrl,
    out: PathLikeOrUrl,
    *,
    recipe: PathLikeOrUrl | None = None,
    overrides: Overrides | None = None,
    overwrite: bool = False,
) -> TrainEditorResult:
    """Train the CUSP network that `agespan.edit` and the `network` engine use.

    Repeating the call resumes an interrupted run, or continues a finished one to a larger `editor.steps`.

    Args:
        source: A photo collection with ages, or a dataset, of which only the training split's portraits are used.
        out: The directory or URL that receives `editor.safetensors` and `training.json`.
        recipe: A preset name or a YAML file. The default is the dataset's recipe, or `paper` for a collection.
        overrides: Recipe values by dotted key, such as `{"editor.steps": 20000}`.
        overwrite: Whether to start again if the run in `out` cannot be resumed.

    Returns:
        The path `editor`, the numbers of `steps` and `faces`, the range of `ages`, the history of the `losses`, and
        the images that were `skipped`.

    Raises:
        InputError: The source, a model or the recipe is invalid, the faces span too few years, or `out` holds other
            files or a run that cannot be resumed.
        WorkError: The loss is not finite, or a training worker or the storage fails.
    """
    loaded_recipe = load_source_recipe(source, recipe, overrides)
    output_directory = resolve_output_directory(out)
    for role in TRAINING_MODEL_ROLES:
        check_model_specified(loaded_recipe, role)
    face_source = FaceSource.from_path(source, loaded_recipe)
    face_source.check_output_outside(output_directory)
    training_run = EditorTrainingRun(face_source, output_directory, loaded_recipe, overwrite=overwrite)
    return training_run.train_editor()
