"""What transformers computes for a model, exactly and with a fast back end's rounding."""
