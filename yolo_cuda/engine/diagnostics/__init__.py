"""Checks of the installation and of a dataset."""
