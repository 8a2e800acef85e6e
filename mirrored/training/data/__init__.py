"""Reading users' data, and feeding it to the devices in batches."""
