"""Every feature beside its best peer, on the same few inputs."""
