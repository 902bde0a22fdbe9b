"""Files: the container, the manifest of the current format, and the upgrade from older ones."""
