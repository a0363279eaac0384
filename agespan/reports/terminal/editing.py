"""Print the results of the commands that edit a photo and train an editor."""

from agespan.reports.terminal.console import print_list, print_skipped_files, print_text
from agespan.synth.backends.editing.cusp.results import TrainEditorResult
from agespan.synth.results import EditResult


def print_edit_result(result: EditResult) -> None:
    print_list(f"Warning: {warning}" for warning in result["warnings"])
    estimates = ", ".join(f"{edit['measured_age']:.0f} for the target {edit['age']}" for edit in result["edits"])
    print_text(f"Source age: {result['own_age']:.0f}. Estimated age after editing: {estimates}.")
    print_text(f"Photo: {result['out']}")
    if result["mask"]:
        print_text(f"Mask: {result['mask']}")


def print_train_editor_result(result: TrainEditorResult) -> None:
    print_skipped_files(result["skipped"])
    min_age, max_age = result["ages"]
    print_text(f"{result['steps']:,} steps on {result['faces']:,} faces, aged {min_age} to {max_age}.")
    losses = ", ".join(f"{name} {loss:.3g}" for name, loss in result["losses"][-1].items() if name != "step")
    print_text(f"Last losses: {losses}.")
    print_text(f"Editor: {result['editor']}")
