"""The options of the passes. Each is spelled here once, with its default, its check and its help.

Keywords, flags and the keys of pipelines, settings files and suites are all drawn from these
models, so nothing here may import more than ``ampc --help`` can afford.
"""
