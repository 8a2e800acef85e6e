"""`mirrored.function`: users' own functions, compiled as a model's steps are."""
