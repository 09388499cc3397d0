"""From a graph to machine code: `plan` orders and places, `kernels` write, `codegen` compiles."""
