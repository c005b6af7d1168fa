"""General plumbing that knows nothing of detection."""
