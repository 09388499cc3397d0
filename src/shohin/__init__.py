"""Run the neural-network file you already ship, and fine-tune it on the device."""
