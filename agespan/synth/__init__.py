"""Build an age-labelled face dataset from photos.

`driver` schedules jobs and loads no model, `worker` runs one job, and `backends` generate the images.
"""
