"""Read the labels of photos from directory names, file names and tables, without decoding any image.

Each kind of input has one entry point:

- `collection.read_collection`: photos by identity. To support another layout, see the `layouts` package.
- `age_sets.read_age_set`: regularization photos by age group. Its layouts are in `age_layouts`.
- `probes.read_probes`: the output images of an external age editor.

All three read tables through `photo_tables`, which interprets the rows that `tables` parses.
"""
