"""The only importer of onnxruntime: sessions, emulation, tracing and calibration."""
