"""From requests to metrics, scores and a verdict. Nothing here reads or writes."""
