"""Finding attention, normalization and products with one input in a forward pass, however a layer wrote them."""
