"""The model classes, each in a separate subpackage."""
