"""Holding the emulator to a device's real kernels, op by op."""
