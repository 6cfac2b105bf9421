"""The `kserve` engine: the Open Inference Protocol over REST."""
