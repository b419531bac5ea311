"""One training loop for all models, evaluation, serving and the run folder."""
