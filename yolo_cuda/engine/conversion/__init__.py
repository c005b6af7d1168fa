"""Writing datasets of any formats as one dataset in one format."""
