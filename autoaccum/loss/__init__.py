"""The loss as a function of sums: recording it, inspecting the record, and replaying it."""
