"""Notes on what a matcher's error rates do not show."""

from collections.abc import Mapping, Sequence

from agespan.evaluation.results import BenchmarkResult, VerificationResult
from agespan.manifests.age_groups import MIN_CROSS_AGE_GAP_YEARS
from agespan.manifests.face_set import FaceSet
from agespan.recfinetune.controls import FEWER_AGED_ARM, REAL_ONLY_ARM, TUNED_ARM, UNAGED_ARM
from agespan.recfinetune.results import ArmRecord, FinetuneMeasurements

DEMO_DATA_NOTICE = (
    "These are not real faces. They come from drawings and tiny models, and say nothing about real matchers."
)


def list_finetune_limitations(report: FinetuneMeasurements, possible_duplicate_count: int) -> list[str]:
    """Return every note of a fine-tuning report. `possible_duplicate_count` held-out identities may be trained on."""
    notes = [_describe_selection(report["training"][TUNED_ARM])]
    if report["test"]:
        notes += list_verification_limitations(report["test"], possible_duplicate_count)
    else:
        notes.append("There are no test identities, so there are no test error rates.")
    notes += _list_cross_age_limitations(report)
    notes += _list_control_limitations(report["training"])
    return notes + list_benchmark_limitations(report["benchmarks"])


def list_verification_limitations(results: VerificationResult, possible_duplicate_count: int) -> list[str]:
    """Return the notes on one set of faces, of which `possible_duplicate_count` identities may be trained on."""
    notes = []
    if not results["gallery_photos"]:
        notes.append("The dataset has no real photos, so Ori-Ori and Ori-Mod cannot be measured.")
    if results["people_left_out"]:
        notes.append(f"{results['people_left_out']:,} random identities were left out, to limit the number of pairs.")
    if results["probes"]:
        notes.append("Mod faces are generated, so a good score on them may only reflect the generator's style.")
    if results["unchanged_edits"]:
        notes.append(
            f"{results['unchanged_edits']:,} edits nearly copy their photos, so they count in the age MAE and form no "
            "pairs."
        )
    if possible_duplicate_count:
        notes.append(
            f"{possible_duplicate_count} held-out identities may also be in the training data, which would make the "
            "error rates optimistic."
        )
    return notes


def list_benchmark_limitations(benchmarks: Sequence[BenchmarkResult]) -> list[str]:
    notes = [
        f"{benchmark['shared_people']} training identities may also be in {benchmark['name']}, which would make its "
        "error rates optimistic."
        for benchmark in benchmarks
        if benchmark["shared_people"]
    ]
    for benchmark in benchmarks:
        if benchmark["protocol"] == "all pairs":
            notes += [f"{benchmark['name']}: {note}" for note in list_verification_limitations(benchmark, 0)]
    if any(benchmark["shared_people"] is None for benchmark in benchmarks):
        notes.append("No matcher's training identities are known here, so the benchmarks were not searched for them.")
    return notes


def list_editor_limitations(faces: FaceSet, copy_limit: float, *, is_gallery_held_out: bool) -> list[str]:
    """Return the notes on another editor's probes. One whose copy score exceeds `copy_limit` is a near copy."""
    probes = [row for row in faces.rows if row.is_aged]
    notes = []
    if not is_gallery_held_out:
        notes.append("If the editor was given one of the gallery's photos, the error rates are optimistic.")
    if copy_count := sum((row.resemblance or 0) > copy_limit for row in probes):
        notes.append(f"{copy_count} probes nearly copy a gallery photo, so these rates are far too low. Hold it out.")
    if missing_count := len(faces.identities) - len({row.identity for row in probes}):
        notes.append(
            f"{missing_count} of the {len(faces.identities)} identities have no probes. Compare editors on the same "
            "identities."
        )
    if unlabelled_count := sum(row.target_age is None for row in probes):
        notes.append(f"{unlabelled_count} probes have no target age, so their age error is unknown.")
    return notes


def _describe_selection(record: ArmRecord) -> str:
    """Say which weights the run selected, and why."""
    step = record["chosen"]["step"]
    blend = record["chosen"]["blend"]
    candidates = record["candidates"]
    if candidates is None:
        return "The result is the last step, which was not checked on validation identities."
    if step and blend < 1:
        return f"Validation selected step {step}, blended with {1 - blend:.0%} of the original."
    if step:
        return f"Validation selected step {step}."
    if candidates[0]["real"] is None and candidates[0]["synthetic"] is None:
        return (
            "The result is the original matcher: there are too few validation identities to show that training does "
            "no harm. Add identities, or train unchecked with --set finetune.choose=false."
        )
    return "The result is the original matcher: no checkpoint was better on validation identities."


def _list_cross_age_limitations(report: FinetuneMeasurements) -> list[str]:
    """Return a note unless some real test pair is known to span a large age gap."""
    benchmarks = report["benchmarks"]
    all_pair_results = [report["test"], *(result for result in benchmarks if result["protocol"] == "all pairs")]
    if any(results and results["cross_age_pairs"] for results in all_pair_results):
        return []
    note = (
        "Not shown: that real faces match better across age. No real test pair is labelled "
        f"{MIN_CROSS_AGE_GAP_YEARS} years apart"
    )
    if any(benchmark["protocol"] == "folds" for benchmark in benchmarks):
        return [f"{note}, and a list of pairs shows it only if it was made for that."]
    return [f"{note}. Add a --benchmark."]


def _list_control_limitations(records_by_arm: Mapping[str, ArmRecord]) -> list[str]:
    """Return a note for each control or validation check that the run lacks."""
    tuned = records_by_arm[TUNED_ARM]
    notes = []
    if tuned["images"]["aged"]:
        if UNAGED_ARM not in records_by_arm and REAL_ONLY_ARM in records_by_arm:
            notes.append("An unaged edit is the photo itself, so the real photos alone are the only control.")
        elif UNAGED_ARM not in records_by_arm:
            notes.append("Not shown: that ageing caused any change. --controls trains without it, to compare.")
        elif REAL_ONLY_ARM not in records_by_arm:
            notes.append("Not shown: what real photos alone would do, since the training data has none.")
        candidates = tuned["candidates"]
        if candidates and tuned["chosen"]["step"] and candidates[0]["real"] is None:
            notes.append("Validation had too few real photos to check that they match as well as before.")
    if FEWER_AGED_ARM in records_by_arm:
        notes.append(
            f"There are only {records_by_arm[UNAGED_ARM]['images']['unaged']} unaged images, so {UNAGED_ARM} is "
            f"compared with {FEWER_AGED_ARM}, which has as few aged ones. Raise sample.unaged to generate more."
        )
    return notes
