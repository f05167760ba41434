"""The user's model as a step runs it."""
