"""Loops, branches and recomputation: the primitives that hold subgraphs."""
