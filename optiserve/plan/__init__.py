"""What can be known without a launch: model shape, memory fit, speed, a space to search."""
