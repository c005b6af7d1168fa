"""From photos, videos and cameras to boxes."""
