"""A loader's batch: counting, cutting, moving and joining its samples, and their outputs."""
