"""Readers and writers of model files. `detect.read_model` picks one by the file's content."""
