"""The Trainer, and what a whole run needs beyond single steps."""
