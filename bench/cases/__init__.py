"""Each module's `cases()` is timed. Unless a case says otherwise: YOLOv3 heads, 416, 80 classes."""

# In the order of the table, the kernels first: a run that is cut short still has those.
MODULES = ("heads", "task_aligned", "suppression", "layers", "detection", "under_patch", "training", "export", "photos")
