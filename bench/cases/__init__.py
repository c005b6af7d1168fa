"""Each module's `cases()` is timed. Unless a case says otherwise: YOLOv3 heads, 416, 80 classes."""
