"""Fine-tuning with `AutoAccumTrainer` in place of a stock trainer, with its settings left in."""
