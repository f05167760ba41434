"""The parts of one step: batches, loss weights, rollback, BatchNorm and ranks."""
