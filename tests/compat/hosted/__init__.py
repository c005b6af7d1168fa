"""Tests that import the YOLO packages. pytest does not collect these names: ../test_patch.py runs them."""
