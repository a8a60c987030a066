"""A fitted mixed model: its inference, diagnostics and summaries."""
