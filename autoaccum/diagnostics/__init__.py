"""Questions about a model that are answered without training it."""
