"""The intermediate representation. `ops` is the builder; `core` has the data structures."""
