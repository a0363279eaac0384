"""Archive what a released commit writes, so that tests can open it with later code.

    python -m scripts.release_outputs 9259bb4 tests/release/0.1.0.tar.xz

The commit is extracted and run under WORK_DIRECTORY, since stored recipes and tables contain absolute paths.
"""

import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import yaml

WORK_DIRECTORY = Path("/tmp/agespan-release")
SOURCE_DIRECTORY = WORK_DIRECTORY / "source"
OUTPUT_DIRECTORY = WORK_DIRECTORY / "outputs"

# Overrides of the `demo` preset. They are archived, so that tests repeat the same command lines.
OVERRIDES = {
    "workers": 1,
    "regularization.per_group": 1,
    "regularization.steps": 8,
    "personalize.steps": 4,
    "sample.steps": 8,
    "sample.groups": ["teenager", "old"],
    "sample.keep": 1,
    "limits.similarity": -1,
    "finetune.steps": 4,
    "finetune.batch": 8,
    "finetune.choose": False,
    "editor.size": 32,
    "editor.width": 16,
    "editor.batch": 4,
    "editor.steps": 2,
}
RECIPE_FLAGS = ["--recipe", "demo", *(f"--set={key}={json.dumps(value)}" for key, value in OVERRIDES.items())]
# These settings suit 4-byte values, since the archive is mainly float32 weights.
XZ_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 9, "lc": 0, "lp": 2}]
# This program runs against the released commit, so it uses the module names of that commit.
DRAW_PHOTOS = """
from pathlib import Path
from agespan.drawn.faces import write_photos
write_photos(Path("photos"), 6, 3, 0)
"""


def start_python(*arguments: str) -> subprocess.Popen[bytes]:
    """Start Python in OUTPUT_DIRECTORY, with the released source on its path."""
    environment = os.environ | {"PYTHONPATH": str(SOURCE_DIRECTORY)}
    return subprocess.Popen([sys.executable, *arguments], cwd=OUTPUT_DIRECTORY, env=environment)


def run_python(*arguments: str) -> None:
    """Run `start_python` to completion, and raise CalledProcessError if it fails."""
    exit_status = start_python(*arguments).wait()
    if exit_status != 0:
        raise subprocess.CalledProcessError(exit_status, arguments)


def run_agespan(*arguments: str) -> None:
    run_python("-m", "agespan", *arguments)


def write_photo_table() -> None:
    """List the photos in `photos.csv`, with one user-defined column."""
    photo_paths = sorted(path.relative_to(OUTPUT_DIRECTORY) for path in OUTPUT_DIRECTORY.glob("photos/*/*.jpg"))
    rows = [f"{path},{path.parent.name},Northfield" for path in photo_paths]
    (OUTPUT_DIRECTORY / "photos.csv").write_text("\n".join(["path,identity,clinic", *rows, ""]))


def count_finished_identities(dataset_name: str) -> int:
    return len(list(OUTPUT_DIRECTORY.glob(f"{dataset_name}/private/people/0*")))


def interrupt_build(finished_count: int) -> None:
    """Start building the dataset `interrupted`, and send SIGINT when `finished_count` identities are finished."""
    process = start_python("-m", "agespan", "build", "photos.csv", "--out", "interrupted", *RECIPE_FLAGS)
    while process.poll() is None and count_finished_identities("interrupted") < finished_count:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    if process.wait() == 0:
        raise RuntimeError("The build finished before SIGINT.")


def write_outputs() -> None:
    """Run the released commands that store files, in OUTPUT_DIRECTORY."""
    run_python("-c", DRAW_PHOTOS)
    write_photo_table()
    (OUTPUT_DIRECTORY / "overrides.yaml").write_text(yaml.safe_dump(OVERRIDES))
    run_agespan("build", "photos.csv", "--out", "finished", *RECIPE_FLAGS)
    interrupt_build(finished_count=2)
    run_agespan("finetune", "finished", "--out", "tuned")
    run_agespan("train-editor", "finished", "--out", "editor")
    run_agespan("study", "finished", "--questions", "2")
    run_agespan("audit", "finished", "--out", "audit")
    run_agespan("evaluate", "finished", "--out", "evaluation", "--scores")
    run_agespan("export", "finished", "--to", "folders", "--out", "export")


def clear_owner_and_mtime(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def extract_source(commit: str) -> None:
    """Extract the `agespan` package of `commit` to SOURCE_DIRECTORY."""
    source_archive = subprocess.check_output(["git", "archive", commit, "agespan"])
    subprocess.run(["tar", "-x", "-C", SOURCE_DIRECTORY], input=source_archive, check=True)


def archive_outputs(archive_path: str) -> None:
    """Write the contents of OUTPUT_DIRECTORY to the .tar.xz file `archive_path`."""
    with lzma.open(archive_path, "wb", filters=XZ_FILTERS) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for path in sorted(OUTPUT_DIRECTORY.iterdir()):
            archive.add(path, path.name, filter=clear_owner_and_mtime)


def main(commit: str, archive_path: str) -> None:
    WORK_DIRECTORY.mkdir()
    try:
        SOURCE_DIRECTORY.mkdir()
        OUTPUT_DIRECTORY.mkdir()
        extract_source(commit)
        write_outputs()
        archive_outputs(archive_path)
    finally:
        shutil.rmtree(WORK_DIRECTORY)


if __name__ == "__main__":
    main(*sys.argv[1:])
