"""Fine-tuning: the Trainer, its data, its checkpoints and the compiled learner below them."""
