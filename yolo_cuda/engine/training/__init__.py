"""From a dataset on disk to a trained detector."""
