"""The working graph: loading, saving, types, queries, edits and a builder, on onnx-ir."""
