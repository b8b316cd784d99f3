"""Running a step again and again: the Trainer, its loop, ranks and export."""
