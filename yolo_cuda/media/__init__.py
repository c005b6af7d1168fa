"""Photos and video: reading, writing, letterboxing and drawing."""
