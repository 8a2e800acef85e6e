"""Finding devices, naming them, and knowing which are in force."""
