"""Datasets, targets, augmentation and anchors."""
