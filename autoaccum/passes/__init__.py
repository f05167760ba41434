"""What is done with the micro-batches of one attempt."""
