"""From a file and options to a program. `client` is light; the rest loads only on a cache miss."""
