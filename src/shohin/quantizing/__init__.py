"""Making an 8-bit model from a float one, calibrated on samples of its input."""
