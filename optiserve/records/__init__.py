"""The types and protocols that the other folders share. They import nothing else of ours."""
