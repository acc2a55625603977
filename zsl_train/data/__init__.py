"""Training data: the dataset, its descriptions, its folds and their statistics."""
