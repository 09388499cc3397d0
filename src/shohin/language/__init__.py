"""Language models: tokens, chat templates, sampling, and text as training data."""
