"""From a job to a bundle. `client.compile` is the way in, and `building` does the work."""
