"""Edit the age of source photos, with no per-identity training.

An `engine.EditEngine` ages aligned frames, and `editor` runs it in batches. `backend` applies it to the photos of a
build, and `photo_editing` to the one photo of `agespan edit`.
"""
