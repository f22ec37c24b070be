"""Programs on the shards of DTensors."""
