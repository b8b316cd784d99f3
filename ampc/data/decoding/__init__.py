"""Feeding a decoder: what each of its inputs is for, and what it holds from step to step."""
