"""Compiling a traced function, binding it to memory on the devices, and running it."""
