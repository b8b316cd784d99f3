"""What the package exports, assembled from the passes."""
