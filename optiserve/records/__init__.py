"""The types that the other folders share. They hold data and import nothing else of ours."""
