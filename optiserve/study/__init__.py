"""One trial, and the loop over trials: baseline, search, finalists."""
