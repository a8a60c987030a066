"""The public API: the entry points, such as cmc and glm, and the result classes."""
