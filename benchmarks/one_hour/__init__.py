"""What a whole study costs and how right its answer is, on a server whose speed is hidden."""
