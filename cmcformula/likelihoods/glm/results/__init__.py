"""A fitted GLM: its inference, diagnostics and summaries."""
