"""Recomputation: the backward pass computes forward tensors again, so that few are kept for it.

``joint`` describes the graph, ``choose`` picks the nodes, and ``rebuild`` adds their copies. It all
comes after the cast pass, so a copy has its original's types and gives the same bits.
"""
