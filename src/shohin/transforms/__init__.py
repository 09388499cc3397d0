"""Graph to graph. A rule takes a node and its rebuilt inputs, and gives a replacement or None."""
