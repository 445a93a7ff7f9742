"""Steps under tensor and pipeline parallelism."""
