"""Run the jobs of a build, with or without Ray.

The driver calls the functions in `tasks` on a `state.Worker`. `identity_job` runs batches of jobs, and
`identity_builder` fills one identity's quotas: `generation` obtains images from the backend, `scoring` measures them
and `gates` accepts or rejects them.
"""
