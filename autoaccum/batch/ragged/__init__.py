"""Values that hold samples of different sizes in one tensor, and know which part is whose."""
