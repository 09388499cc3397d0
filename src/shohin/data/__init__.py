"""Data sets, streamed from disk: ten times the data takes no more memory."""
