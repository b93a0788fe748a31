"""One fit, evaluate and predict loop for both engines."""
