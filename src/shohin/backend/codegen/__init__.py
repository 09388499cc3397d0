"""From vector code to a machine-code image. The only package that names an instruction set."""
