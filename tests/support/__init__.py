"""Helpers and data builders that several test modules share."""
