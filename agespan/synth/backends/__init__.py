"""Image generation backends, one for each value of the recipe key `engine`.

To add a backend:

1. Add its name to `EngineName` and its settings to `Recipe`, in `agespan.config.recipe`. List their keys in its
   spec's `exclusive_setting_prefixes`, so that the stored datasets of other backends still resume.
2. Create a subpackage here with a `spec.BackendSpec`, which describes it to the driver, and a `base.Backend` and a
   `base.IdentityGenerator`, which run on workers.
3. Add the spec to `registry.BACKENDS`.

Quotas, safety checks, gates, the age correction loop and storage are in `agespan.synth.worker`, for all backends.
"""
