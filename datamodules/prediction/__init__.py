"""From a model's outputs to tables of predictions, and serving."""
