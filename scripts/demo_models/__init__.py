"""Train the models that `agespan demo` bundles, on cartoon faces only."""
