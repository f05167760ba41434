"""Adapters for other libraries. `import autoaccum` loads none of them."""
