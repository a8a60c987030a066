"""The objects that the entry points return."""
