"""From a graph to a schedule: which kernels run, in what order, on which bytes."""
