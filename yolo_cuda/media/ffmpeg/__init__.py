"""Video files and cameras, through PyAV. Others import these modules only once they meet a video."""
