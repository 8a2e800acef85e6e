"""Finding and naming devices, choosing among them, claiming them, and the links between them."""
