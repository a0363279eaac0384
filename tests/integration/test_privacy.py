"""Put markers in names, table cells and paths, run every command, and search every file that the commands write."""

import csv
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import agespan
from agespan.manifests.build_state.adapters import AdapterFile
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.formats.exports import FORMATS
from agespan.recfinetune.controls import CONTROL_ARMS, TUNED_ARM
from tests.support.common import DEMO_MODELS, MINIMAL_OVERRIDES
from tests.support.markers import find_markers

SURNAME_MARKER = "Qüillford & <Sons>"
CELL_MARKERS = [SURNAME_MARKER, "/data/clinic-marker"]
COLUMN_MARKERS = ["surname_marker", "origin_marker"]
DIRECTORY_MARKER = "directory marker é"
ADAPTER_MARKER = b"adapter marker"
PRIVATE_DIRECTORIES = ("private", "real")
PHOTOS_PER_IDENTITY = 6
JPEG_TAIL_LENGTH = 64  # This many final bytes identify an image in any file.

RUN_OVERRIDES = MINIMAL_OVERRIDES | {"workers": 1, "finetune.choose": False}
UNTRAINED_OVERRIDES = RUN_OVERRIDES | {
    "personalize.steps": 0,
    "sample.groups": ["teenager", "old"],
    "sample.keep": 1,
    "sample.steps": 4,
}
TINY_EDITOR_OVERRIDES = {"editor.size": 32, "editor.width": 16, "editor.batch": 4, "editor.steps": 1}


class CommandOutputs(NamedTuple):
    root: Path
    table_path: Path
    identity_names: list[str]
    command_names: list[str]


class OutputsAfterForget(NamedTuple):
    root: Path
    markers: list[str | bytes]
    """The name, adapter, embeddings, photo hashes and images of the forgotten identity."""
    identifier_matches: list[tuple[str, str | bytes]]
    """The files that held its name, an embedding or a photo hash before any command was repeated."""
    repeated_run_result: dict


def write_photo_table(table_path, photos):
    """Write a table of `photos` with marked cells, and return its names, which differ from `finished_run`'s."""
    names = []
    with table_path.open("w", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "identity", *COLUMN_MARKERS])
        for index, directory in enumerate(sorted(photos.iterdir())):
            name = f"Zoë O'Marker{index} <i>"
            writer.writerows([photo_path, name, *CELL_MARKERS] for photo_path in directory.iterdir())
            names.append(name)
    return names


def create_command_calls(root, table_path):
    """Return a function that runs each command with its output below `root`, in an order in which they can run."""
    dataset = root / "run/dataset"
    recipe_options = {"recipe": "demo", "overrides": RUN_OVERRIDES}
    score_paths = [root / f"evaluation/scores/matcher-1-ori-ori-{kind}.txt" for kind in ("genuine", "impostor")]

    def finetune_matchers():
        agespan.finetune(dataset, root / "run/finetune", controls=True)
        agespan.finetune(dataset, root / "tuned")

    def export_all_formats():
        for format_name in FORMATS:
            agespan.export(dataset, root / f"export-{format_name}", to=format_name)

    def edit_photo():
        photo_path = agespan.inspect(table_path)["items"][0]["path"]
        options = {"save_mask": root / "mask.png", "recipe": "demo", "overrides": {"edit.steps": 2}}
        agespan.edit(photo_path, root / "edited.png", ages=[60], **options)

    def compare_variants():
        overrides = UNTRAINED_OVERRIDES | {"photos.people": 2}
        varied_values = {"sample.guidance": [2, 3]}
        agespan.compare(table_path, root / "pilot", recipe="demo", overrides=overrides, vary=varied_values)

    return {
        "models": lambda: agespan.models(**recipe_options),
        "inspect": lambda: agespan.inspect(table_path, **recipe_options),
        "build": lambda: agespan.build(table_path, dataset, **recipe_options),
        "run": lambda: agespan.run(table_path, root / "run", **recipe_options),
        "status": lambda: agespan.status(dataset),
        "finetune": finetune_matchers,
        "evaluate": lambda: agespan.evaluate(dataset, benchmarks=[table_path], out=root / "evaluation", scores=True),
        "metrics": lambda: agespan.metrics(*score_paths),
        "export": export_all_formats,
        "study": lambda: agespan.study(dataset, out=root / "study", anonymous=True),
        "audit": lambda: agespan.audit(dataset, out=root / "audit"),
        "train_editor": lambda: agespan.train_editor(dataset, root / "editor", overrides=TINY_EDITOR_OVERRIDES),
        "edit": edit_photo,
        "compare": compare_variants,
        "demo": lambda: agespan.demo(root / "demo", overrides=UNTRAINED_OVERRIDES | {"photos.people": 4}),
    }


def read_jpeg_tails(dataset, rows):
    return [jpeg[-JPEG_TAIL_LENGTH:] for _, jpeg in dataset.iter_images(rows)]


def read_stored_embeddings(root, name):
    """Return the bytes of the embedding of `name` in the training record of each matcher below `root`."""
    stored_embeddings = []
    for record_path in root.rglob("*-people.npz"):
        _, names, embeddings, *_ = np.load(record_path).values()
        stored_embeddings += [embedding.tobytes() for embedding in embeddings[names == name]]
    return stored_embeddings


@pytest.fixture(scope="module")
def outputs(warm_cluster, finished_run, photos, tmp_path_factory):
    """The outputs of every command but `forget`."""
    run_directory, _ = finished_run
    marked_directory = tmp_path_factory.mktemp("privacy") / DIRECTORY_MARKER
    root = marked_directory / "outputs"
    shutil.copytree(run_directory / "dataset", root / "run/dataset")
    table_path = marked_directory / "table.csv"
    identity_names = write_photo_table(table_path, photos)
    calls_by_command = create_command_calls(root, table_path)
    for run_command in calls_by_command.values():
        run_command()
    return CommandOutputs(root, table_path, identity_names, list(calls_by_command))


@pytest.fixture(scope="module")
def outputs_after_forget(outputs, tmp_path_factory):
    """A copy of `outputs` after `forget` and a repetition of the commands that read the dataset.

    The pilots and the demo are separate datasets, and are not copied.
    """
    directory = tmp_path_factory.mktemp("forgotten")
    root = shutil.copytree(outputs.root, directory / "outputs", ignore=shutil.ignore_patterns("pilot", "demo"))
    table_path = shutil.copy(outputs.table_path, directory)
    dataset = Dataset(root / "run/dataset")
    entry = next(entry for entry in BuildStateStore(dataset).read_identities() if entry.split == "train")
    rows = [row for row in dataset.read_rows() if row.identity == entry.identity]

    embeddings = read_stored_embeddings(root, entry.name)
    photo_hashes = [row.sha256 for row in rows if row.kind == "real"]
    assert len(embeddings) == 5  # One for each trained matcher.
    assert len(photo_hashes) == PHOTOS_PER_IDENTITY
    AdapterFile(dataset, entry.identity).write_content("fingerprint", ADAPTER_MARKER)
    identifiers = [entry.name, ADAPTER_MARKER, *embeddings, *photo_hashes]
    markers = identifiers + read_jpeg_tails(dataset, rows)

    agespan.forget(dataset.root, entry.name)
    identifier_matches = find_markers(root, identifiers)
    calls_by_command = create_command_calls(root, table_path)
    run_result = calls_by_command["run"]()
    for command_name in ("finetune", "evaluate", "export", "study", "audit"):
        calls_by_command[command_name]()
    return OutputsAfterForget(root, markers, identifier_matches, run_result)


def test_every_command_is_covered(outputs):
    assert {*outputs.command_names, "forget"} == {name for name in agespan.__all__ if name.islower()}


def test_shareable_files_contain_no_marker(outputs, photos):
    dataset = Dataset(outputs.root / "run/dataset")
    real_rows = [row for row in dataset.read_rows() if row.kind == "real"]
    photo_markers = read_jpeg_tails(dataset, real_rows)[::PHOTOS_PER_IDENTITY]
    path_markers = [DIRECTORY_MARKER, str(photos), str(outputs.root.parents[1]), DEMO_MODELS.matcher.source]
    markers = ["O'Marker", "Secret", *CELL_MARKERS, *COLUMN_MARKERS, *path_markers, *photo_markers]
    assert find_markers(outputs.root, markers, PRIVATE_DIRECTORIES) == []


def test_private_files_contain_the_markers(outputs):
    markers = [*outputs.identity_names, *CELL_MARKERS, *COLUMN_MARKERS]
    assert {marker for _, marker in find_markers(outputs.root / "run/dataset/private", markers)} == set(markers)


def test_breakdown_reveals_only_the_named_column(outputs, tmp_path):
    agespan.evaluate(outputs.root / "run/dataset", out=tmp_path, breakdown=["Surname Marker"])
    expected = {("evaluation.html", SURNAME_MARKER), ("evaluation.json", SURNAME_MARKER)}
    assert set(find_markers(tmp_path, CELL_MARKERS)) == expected


def test_unknown_breakdown_column_is_rejected(outputs):
    with pytest.raises(agespan.InputError, match=r"--breakdown sex.*origin_marker, surname_marker"):
        agespan.evaluate(outputs.root / "run/dataset", breakdown=["sex"])


def test_forget_erases_name_and_embeddings_from_all_files(outputs_after_forget):
    assert outputs_after_forget.identifier_matches == []


def test_commands_repeated_after_forget_leave_no_data_of_the_identity(outputs_after_forget):
    assert find_markers(outputs_after_forget.root, outputs_after_forget.markers) == []


def test_repeated_run_retrains_the_controls_that_finetune_added(outputs_after_forget):
    records_by_arm = outputs_after_forget.repeated_run_result["finetune"]["training"]
    identity_counts = {arm: record["people"] for arm, record in records_by_arm.items()}
    assert identity_counts == dict.fromkeys((TUNED_ARM, *CONTROL_ARMS), 3)


def test_forget_in_a_copy_does_not_change_runs_of_the_original(outputs):
    record_path = outputs.root / "tuned/private/matcher-people.npz"
    expected = record_path.read_bytes()
    _, training_names, *_ = np.load(record_path).values()
    copied_dataset = shutil.copytree(outputs.root / "run/dataset", outputs.root / "run/copy")
    try:
        agespan.forget(copied_dataset, str(training_names[0]))
    finally:
        shutil.rmtree(copied_dataset)
    assert record_path.read_bytes() == expected
