"""What training adds to a graph: the choice of weights, losses, the backward pass, optimisers."""
