"""Language models on padded rows, beside the ways in which people accumulate today."""
