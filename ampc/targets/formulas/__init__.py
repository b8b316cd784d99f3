"""Ways in which 16-bit kernels compute, as graph code for the emulator. Targets choose."""
