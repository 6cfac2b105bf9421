"""A run's stages, the events that they emit and its manifest. Nothing here knows Prefect."""
