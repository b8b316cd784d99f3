"""Errors, files and settings. Nothing here imports onnx, so the command line starts quickly."""
